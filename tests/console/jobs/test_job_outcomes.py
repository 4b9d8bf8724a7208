"""The console's account of jobs, trainers and evaluations that did not go as planned, in real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support import tasks
from tests.support.server import eventually

pytestmark = [pytest.mark.services, pytest.mark.long]


@pytest.fixture
def console(console, tenant):
    console.sign_in(tenant.key)
    return console


def test_discarded_steps_leave_the_page_and_a_job_that_did_no_good_says_so(console, server, tenant, tmp_path):
    against = tasks.python(tasks.LETTERS.replace("return ", "return -"))
    options = {"validation": tasks.rows(3), "max_steps": 40, "eval_interval": 40, "batch_size": 8}
    job = tasks.start(tenant, evaluation_grader=against, **options)
    console.open(f"jobs/{job.id}", job.id)
    eventually(lambda: tenant.sdk.jobs.get(job).step >= 3)
    for runner in server.workloads("tunery.runner train"):
        runner.kill()
    job = tenant.sdk.jobs.wait(job, timeout=300)
    assert (job.best_model, job.beat_start) == (tasks.MODEL, False)
    assert [data["step"] for data in tenant.metrics(job)] == list(range(41))
    console.shows("no checkpoint beat the starting model", "their events and rollouts are discarded")
    expect(console.page.locator(".badge", has_text="best")).to_have_count(0)
    console.page.screenshot(path=tmp_path / "job.png", full_page=True)
    console.open(f"jobs/{job.id}/review", job.id)
    expect(console.field("Fork from")).to_have_value("0")


def test_an_evaluation_shows_its_graders_failures(console, tenant):
    def evaluate(formula):
        grader = tasks.python(f"def grade(sample, item):\n    return {formula}")
        options = {"models": [tasks.MODEL], "data": tasks.rows(4), "max_completion_tokens": 2}
        evaluation = tenant.sdk.evaluations.create(grader=grader, **options).id
        console.open(f"evaluations/{evaluation}", "Evaluation")

    evaluate("1 / item['at']")
    console.shows("A grader failed on 1 of the 4 answers", "Median latency")
    evaluate("1 / 0")
    console.shows("A grader failed on 4 of the 4 answers, so there are no scores")
    expect(console.page.get_by_text("Results come when")).to_have_count(0)
    console.open("evaluations", "Evaluations")
    console.shows("with warnings")


def test_an_idle_trainer_is_paused_and_resumed(console, tenant):
    job = tenant.sdk.trainers.create("idle", model=tasks.MODEL).job_id
    console.open(f"jobs/{job}", job)
    for shown, button in [("The trainer is idle", "Pause"), ("paused on request", "Resume")]:
        console.shows(shown)
        console.click(button)
    console.shows("The trainer is idle")
