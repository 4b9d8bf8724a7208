"""A job's open pages when it goes back to a checkpoint, in real Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import tasks
from tests.support.alarm_cases import pair
from tests.support.browser import Console
from tests.support.played import PlayedJob
from tests.support.server import Server, eventually
from tunery.core.compute.types import Observation
from tunery.trainer_jobs.jobs.tables import JobRow

pytestmark = pytest.mark.services

# The job stalls in step 10, so a restart always finds it at step 9.
STALLS = """
import time
def stalls(completions, trainer_state, **_):
    time.sleep(25 if trainer_state.global_step == 9 else 0)
    return [len(str(completion)) / 100 for completion in completions]
"""
OFF_THE_PLOT = """() => [...document.querySelectorAll(".plot svg")].flatMap((plot) =>
    [...plot.querySelectorAll("polyline, line")].filter((line) => {
        const box = line.getBBox();
        return box.x + box.width > plot.width.baseVal.value;
    })).length"""


def headline(console, name):
    return console.page.locator(".headlines > div", has=console.page.get_by_text(name, exact=True)).locator("dd")


@pytest.mark.long
def test_a_restart_at_step_9_takes_both_pages_back_to_step_0(browser, tmp_path, tiny_entry):
    with Server(tmp_path, tiny_entry) as server, browser.new_context() as context:
        tenant = server.tenant()
        grader = {"type": "python", "source": STALLS, "functions": ["stalls"]}
        job = tasks.start(tenant, grader=grader, max_steps=20, eval_interval=20)
        progress = Console(context, server.url)
        review = Console(context, server.url)
        progress.sign_in(tenant.key)
        progress.open(f"jobs/{job.id}", job.id)
        eventually(lambda: tenant.sdk.jobs.get(job).step == 9, 240)
        review.open(f"jobs/{job.id}/review", job.id)
        review.shows("Step 9, line")
        progress.shows("9 of 20", "Training reward")
        server.stop()
        server.start()
        assert tenant.sdk.jobs.pause(job).step == 0
        progress.shows("0 of 20", "the server was restarted")
        expect(progress.page.locator("polyline")).to_have_count(0)
        expect(headline(progress, "Training reward")).to_have_count(0)
        review.shows("Rollouts appear when the first step ends")
        expect(review.page.locator(".card")).to_have_count(0)
    assert progress.faults == review.faults == []


@pytest.mark.parametrize(
    ("paused_for", "runner"),
    [
        (None, "exited"),
        pytest.param(None, "absent", marks=pytest.mark.long),
        pytest.param(None, "preempted", marks=pytest.mark.long),
        *(pytest.param(reason, "exited", marks=pytest.mark.long) for reason in ("request", "budget", "monthly_cap")),
    ],
)
def test_nothing_of_the_discarded_steps_stays_on_either_page(staged, stage, paused_for, runner):
    job = PlayedJob(stage, staged.client)
    for step in range(1, 10):
        error = {"error": "unreadable"} if step > 7 else {}
        job.report(step, [pair(step, {"score": step / 5}, error)])
    stage.checkpoint(job.id, 3).raise_for_status()
    review = Console(staged.page.context, staged.url)
    review.open(f"jobs/{job.id}/review", job.id)
    review.shows("9a")
    staged.open(f"jobs/{job.id}", job.id)
    staged.shows("9 of 40", "Alarm at step 8")
    stage.change(JobRow, job.id, paused_for=paused_for)
    stage.compute.states[stage.attempt(job.id).id] = Observation(runner, "it was lost")
    stage.reconcile()
    staged.shows("3 of 40", "paused" if paused_for else "running")
    expect(headline(staged, "Training reward")).to_have_text("0.30")
    expect(staged.page.locator(".alarmed")).to_have_count(0)
    expect(review.page.locator(".group h2")).to_have_text([re.compile(f"Step {step},") for step in (3, 2, 1)])
    assert staged.page.evaluate(OFF_THE_PLOT) == review.page.evaluate(OFF_THE_PLOT) == 0
    assert review.faults == []


@pytest.mark.long
def test_steps_whose_events_an_earlier_release_kept_are_not_shown(staged, stage):
    job = PlayedJob(stage, staged.client)
    for step in range(1, 10):
        job.report(step, [pair(step, {"score": 0})])
    stage.change(JobRow, job.id, step=0)
    staged.open(f"jobs/{job.id}", job.id)
    staged.shows("0 of 40", "The curve starts with the first step")
    expect(staged.page.locator("polyline, .alarmed")).to_have_count(0)
    expect(headline(staged, "Training reward")).to_have_count(0)
