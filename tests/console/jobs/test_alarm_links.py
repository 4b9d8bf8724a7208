"""From each kind of alarm to the rollouts that raised it, in real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support import tasks
from tests.support.alarm_cases import CASES
from tests.support.played import PlayedJob, sample

pytestmark = pytest.mark.services

LINK = "Read the rollouts that raised it"
IN_CI = ("one answer in validation",)


def follow_the_alarm(console, job_id):
    console.open(f"jobs/{job_id}", job_id)
    console.page.get_by_role("link", name=LINK).first.click()
    expect(console.field("Show")).to_be_visible()


def answers_on_screen(page):
    while (more := page.get_by_role("button", name="Show more")).count():
        shown = page.locator(".card").count()
        more.click()
        expect(page.locator(".card")).not_to_have_count(shown)
    return page.locator(".card .answer").all_inner_texts()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in IN_CI else pytest.mark.long) for name in CASES]
)
def test_an_alarms_link_opens_exactly_the_rollouts_that_raised_it_ready_to_mark(staged, stage, name):
    case = CASES[name]
    page = staged.page
    job = PlayedJob(stage, staged.client, task="sums")
    case.play(job)
    for _ in range(2):
        follow_the_alarm(staged, job.id)
        staged.shows(f"Alarm at step {case.step}: {case.alarm.replace('_', ' ')}")
        answers = answers_on_screen(page)
        assert (answers if case.ranked else sorted(answers)) == (
            case.evidence if case.ranked else sorted(case.evidence)
        )
        job.store_alarms_as_earlier_releases_did()
    if case.alarm == "grader_errors":
        expect(page.locator(".card .notice", has_text="unreadable")).to_have_count(len(case.evidence))
    staged.click("Bad")
    staged.shows("1 mark for audits")
    assert [(mark["answer"], mark["task"]) for mark in job.get("marks")] == [(answers[0], "sums")]
    staged.fits()


@pytest.mark.long
def test_the_link_of_a_graders_failures_opens_the_task_that_has_them(staged, stage):
    job = PlayedJob(stage, staged.client, task="sums")
    job.report(1, validation=[sample("failed", evaluation_error="unreadable")])
    event = {"key": "errors-evaluation-1", "message": "It failed.", "data": {"step": 1, "grader_errors": 1}}
    stage.workload(job.id).post("events", json=event).raise_for_status()
    staged.open(f"jobs/{job.id}", job.id)
    staged.page.get_by_role("link", name="Read those rollouts").click()
    expect(staged.field("Task")).to_have_value("sums")
    assert answers_on_screen(staged.page) == ["failed"]


@pytest.mark.long
def test_the_link_says_when_its_rollouts_have_expired_or_been_discarded(staged, stage):
    job = PlayedJob(stage, staged.client)
    CASES["no signal from the start"].play(job)
    stage.platform.settings.rollout_megabytes = stage.job(job.id).rollout_bytes / 2**20
    job.report(7, [[sample("new", 1), sample("new", 0)]])
    follow_the_alarm(staged, job.id)
    staged.shows("The rollouts before step 2 are no longer stored", "5a")
    for step in range(8, 20):
        job.report(step, [[sample("new", 1), sample("new", 0)]])
    staged.page.reload()
    staged.shows("Alarm at step 5", "These rollouts are no longer stored")
    stage.crash(job.id)
    staged.shows("That alarm was withdrawn")


@pytest.mark.long
def test_a_real_jobs_failing_evaluation_grader_leads_to_its_errors(console, tenant):
    broken = tasks.python(
        "def grade(sample, item):\n"
        "    if item['at'] and 'held' in item: raise ValueError('cannot read it')\n"
        "    return 1\n"
    )
    held_out = [{"prompt": f"held {at}", "at": at, "held": True} for at in range(10)]
    job = tasks.start(tenant, validation=held_out, evaluation_grader=broken, max_steps=1)
    tenant.sdk.jobs.wait(job, timeout=300)
    console.sign_in(tenant.key)
    console.open(f"jobs/{job.id}", job.id)
    for link in (LINK, "Read those rollouts"):
        console.page.locator(".alarmed:has-text('grader errors'), table").get_by_role("link", name=link).first.click()
        expect(console.field("Only")).to_have_value("evaluation_errors")
        expect(console.page.locator(".card")).to_have_count(9)
        expect(console.page.locator(".card .notice", has_text="cannot read it")).to_have_count(9)
        console.page.go_back()
