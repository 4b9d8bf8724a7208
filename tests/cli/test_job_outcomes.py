"""The command line's account of jobs that did no good, and of an idle trainer, with real runners."""

import pytest

from tests.support import tasks
from tests.support.server import eventually

pytestmark = [pytest.mark.services, pytest.mark.long]


def test_a_job_that_ends_worse_than_it_began_names_its_starting_model(tunery, tenant):
    against = tasks.python(tasks.LETTERS.replace("return ", "return -"))
    options = {"validation": tasks.rows(3), "max_steps": 24, "eval_interval": 24, "batch_size": 8}
    job = tenant.sdk.jobs.wait(tasks.start(tenant, evaluation_grader=against, **options), timeout=200)
    assert f"{tasks.MODEL} (no checkpoint beat the start)" in tunery("jobs", "get", job.id).stdout


def test_a_broken_evaluation_grader_gives_no_score_and_the_reward_decides(tunery, tenant):
    broken = tasks.python("def grade(sample, item):\n    return item['city']")
    job = tasks.start(tenant, evaluation_grader=broken, validation=tasks.rows(3), max_steps=1)
    job = tenant.sdk.jobs.wait(job, timeout=200)
    events = " ".join(tunery("jobs", "events", job.id).stdout.split())
    assert "evaluation score none" in events and "The evaluation grader failed on nearly every" in events
    assert "full_valid_evaluation_score" not in tenant.sdk.jobs.checkpoints(job)[0].metrics
    assert job.best_model


def test_an_idle_trainer_is_paused_and_resumed(tunery, tenant):
    job = tenant.sdk.trainers.create("idle", model=tasks.MODEL).job_id
    eventually(lambda: tenant.sdk.jobs.get(job).paused_for == "idle")
    assert "request" in tunery("jobs", "pause", job).stdout
    tunery("jobs", "resume", job)
    assert tenant.sdk.jobs.get(job).paused_for == "idle"
