"""Installed outside the checkout, as users install it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support import tasks
from tests.support.server import Server
from tunery import Tunery, console
from tunery.trainer_jobs.jobs.workload import TRAINING

pytestmark = [pytest.mark.services, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def scripts(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_COMPILE", "0")  # it would take longer than the rest, for modules that are never imported
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    yield tmp_path / "venv/bin"
    shutil.rmtree(tmp_path / "venv")


def install(scripts, *requirements):
    run(scripts / "pip", "install", "--constraint", ROOT / "constraints.txt", *requirements)


@pytest.fixture
def wheel(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    (built,) = tmp_path.glob("*.whl")
    return built


def test_the_wheel_is_slim_by_itself(scripts, wheel, tmp_path):
    install(scripts, wheel)
    installed = run(scripts / "pip", "freeze").lower()
    assert not [name for name in ("torch", "fastapi", "sqlalchemy") if name in installed]
    run(scripts / "python", "-c", "from tunery import AsyncTunery, Tunery; Tunery(api_key='k')", cwd=tmp_path)
    refused = subprocess.run([scripts / "tunery", "serve"], capture_output=True, text=True, cwd=tmp_path)
    assert 'pip install ".[all]"' in refused.stderr


@pytest.mark.long
def test_the_wheel_runs_the_demo_with_its_extras(scripts, wheel, tmp_path):
    install(scripts, f"{wheel}[all]")
    assert "Exact match" in run(scripts / "tunery", "demo", "--steps", "1", "--held-out", "2", cwd=tmp_path)


@pytest.mark.long
def test_a_local_git_url_installs(scripts):
    install(scripts, f"tunery @ git+file://localhost{ROOT}")
    assert "jobs" in run(scripts / "tunery", "--help")


def build(image, scripts):
    """Installs the image's pinned requirements and Tunery in a clean environment, and returns its entry command.

    `make test-images` builds the images themselves.
    """
    pins = (ROOT / f"infra/docker/{image}.txt").read_text().splitlines()
    requirements = [each for each in pins if not each.startswith(("nvidia-", "cuda-", "triton="))]
    install(scripts, "--no-deps", ROOT, *requirements)
    lines = (line.partition(" ") for line in (ROOT / f"infra/docker/{image}.Dockerfile").read_text().splitlines())
    entry = [
        word for instruction, _, rest in lines if instruction in ("ENTRYPOINT", "CMD") for word in json.loads(rest)
    ]
    return [scripts / entry[0], *entry[1:]]


@pytest.mark.long
def test_the_clusters_server_image_has_no_torch_and_serves_from_postgres_and_s3(scripts, tmp_path, postgres, s3):
    entry = build("server", scripts)
    assert "torch" not in run(scripts / "pip", "freeze")
    cluster = {"namespace": "a", "installation": "a", "image": "a", "modelCacheClaim": "a"}
    settings = {
        "database_url": postgres.new_database(),
        "blob_url": s3.new_url(),
        "compute": "kubernetes",
        "reconcile": "false",
    }
    settings |= {
        "kubernetes": json.dumps(cluster),
        "models_dir": "models",
        "internal_url": "http://a",
        "admin_key": "k",
        "secret_key": "s" * 32,
    }
    environment = os.environ | {f"TUNERY_{name.upper()}": value for name, value in settings.items()}
    command = [*entry, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            client = Tunery(base_url=(url := process.stdout.readline().split()[-1]), api_key="k", tenant="acme")
            client.tenants.create("acme")
            assert all(httpx.get(url + path).is_success for path in console.FILES)
            # With no cluster behind this server, only a grader that needs no sandbox can run.
            grader = {"type": "string_check", "input": "a", "reference": "a", "operation": "eq"}
            assert client.files.upload([{"prompt": "a"}]).bytes and client.graders.run(grader, "").reward == 1
        finally:
            process.terminate()


@pytest.mark.long
def test_the_clusters_workload_image_runs_an_admission_and_a_training(scripts, tmp_path, tiny_entry):
    """Without vLLM, whose wheels need CUDA. The server starts its workloads with the image's Python."""
    entry = build("workload", scripts)
    assert "sqlalchemy" not in run(scripts / "pip", "freeze").lower() and entry[1:] == [
        "-P",
        "-m",
        *TRAINING.command.split()[:-1],
    ]
    launcher = f"import sys; from tunery.cli.main import main; sys.executable = {str(entry[0])!r}; main()"
    with Server(tmp_path / "data", tiny_entry, launcher=["-c", launcher]) as server:
        tenant = server.tenant()
        job = tenant.sdk.jobs.wait(tasks.start(tenant, max_steps=1))
        assert tenant.sdk.chat(job.fine_tuned_model, "hi", max_tokens=1).usage.completion_tokens == 1
