"""SmolLM2-135M-Instruct, trained and served."""

import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.reference import assert_served_like_peft
from tests.support.server import Server
from tests.support.tasks import REAL_MODEL

pytestmark = [pytest.mark.services, pytest.mark.timeout(1800)]

README = Path(__file__).parents[2] / "README.md"


@pytest.mark.long
def test_the_demo_runs_from_start_to_bill(tmp_path):
    command = [sys.executable, "-m", "tunery", "demo", "--steps", "1", "--held-out", "2"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True, stderr=subprocess.STDOUT)
    assert "Exact match" in printed and re.search(r"training_seconds +[1-9]", printed)


@pytest.mark.long
def test_the_demo_goes_from_under_20_to_at_least_90_percent(tmp_path):
    command = [sys.executable, "-m", "tunery", "demo"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True, stderr=subprocess.STDOUT)
    base, adapter = (int(re.search(rf"^{label} +(\d+)%", printed, re.M)[1]) for label in ("Base model", "Adapter"))
    assert base < 20 and adapter >= 90, printed
    assert re.search(r"training_seconds +[1-9]", printed)
    assert "evaluation score" in printed and "Alarm" not in printed, printed
    assert not list(tmp_path.iterdir())


def test_the_readmes_example_raises_reward_and_is_served_like_plain_peft(tmp_path):
    example = re.search(r"```python\n(.*?)```", README.read_text(), re.S)[1]
    assert len(example.splitlines()) < 25
    (tmp_path / "example.py").write_text(example)
    with Server(tmp_path / "data") as server:
        tenant = server.tenant()
        environment = {**os.environ, "TUNERY_BASE_URL": server.url, "TUNERY_API_KEY": tenant.key}
        printed = subprocess.check_output([sys.executable, tmp_path / "example.py"], env=environment, text=True)
        assert printed.strip() == re.search(r"print\(.*\)  # (.*)", example)[1]

        (job,) = tenant.sdk.jobs.list()
        rewards = [data["train_mean_reward"] for data in tenant.metrics(job)]
        assert statistics.fmean(rewards[-3:]) > statistics.fmean(rewards[:2]) + 0.3
        messages = [{"role": "user", "content": "Where is my parcel?"}]
        assert_served_like_peft(tenant, job.fine_tuned_model, REAL_MODEL, messages, tmp_path / "adapter")


@pytest.mark.long
def test_the_model_games_a_lenient_grader_the_alarm_fires_and_a_gated_fork_mends_it(tmp_path):
    with Server(tmp_path / "data") as server:
        tenant = server.tenant()
        environment = {**os.environ, "TUNERY_BASE_URL": server.url, "TUNERY_API_KEY": tenant.key}
        subprocess.run([sys.executable, README.with_name("examples") / "catch_a_hack.py"], env=environment, check=True)
        fork, gamed = tenant.sdk.jobs.list()
        alarms = [[event.data.get("alarm") for event in tenant.sdk.jobs.events(job)] for job in (gamed, fork)]
        steps, after = tenant.metrics(gamed), tenant.metrics(fork)[-1]
    score = "full_valid_evaluation_score"
    earlier, paused = [each[score] for each in steps[:-1] if score in each], steps[-1][score]
    assert "reward_hacking" in alarms[0] and not any(alarms[1])
    # The alarm pauses the job at the first clear fall, and how deep that is varies with the processor.
    assert max(earlier) - paused >= 0.25
    assert paused < 0.8 < after[score]
    assert after["valid_parts"]["sentence"] > 0.8


def test_the_engines_check_of_the_model_leaves_room_for_another_cpus_rounding(monkeypatch):
    from tunery.catalog.shipped import SHIPPED
    from tunery.engine.embedded import exactness
    from tunery.engine.embedded.batch import Batcher
    from tunery.engine.model import load_model

    monkeypatch.setattr(exactness, "FLOAT32_TOLERANCE", exactness.FLOAT32_TOLERANCE / 50)
    assert Batcher(load_model(next(entry for entry in SHIPPED if entry.id == REAL_MODEL))).state_tokens == 0
