"""Installed outside the checkout, as users install it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.services, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def scripts(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    yield tmp_path / "venv/bin"
    shutil.rmtree(tmp_path / "venv")


def install(scripts, requirement):
    run(scripts / "pip", "install", "--constraint", ROOT / "constraints.txt", requirement)


def one_step_demo(scripts):
    return run(scripts / "tunery", "demo", "--steps", "1", "--held-out", "2", cwd=scripts.parents[1])


def test_the_wheel_is_slim_by_itself_and_runs_the_demo_with_its_extras(scripts, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    install(scripts, wheel)
    installed = run(scripts / "pip", "freeze").lower()
    assert not [name for name in ("torch", "fastapi", "sqlalchemy") if name in installed]
    run(scripts / "python", "-c", "from tunery import AsyncTunery, Tunery; Tunery(api_key='k')", cwd=tmp_path)
    refused = subprocess.run([scripts / "tunery", "serve"], capture_output=True, text=True, cwd=tmp_path)
    assert 'pip install ".[all]"' in refused.stderr

    install(scripts, f"{wheel}[all]")
    assert "Exact match" in one_step_demo(scripts)


def test_a_local_git_url_runs_the_demo(scripts):
    install(scripts, f"tunery[all] @ git+file://localhost{ROOT}")
    assert "Exact match" in one_step_demo(scripts)
