"""Edits of a job's graders on the review screen: keeping them, saving them, and resuming or forking with them."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import tasks

pytestmark = pytest.mark.services
RESUME = "Resume with this grader"


def scoring(value):
    return f"def grade(sample, item): return {value}"


def sources(job):
    method = job.method["reinforcement"]
    return [task["grader"]["source"] for task in method.get("tasks") or [method]]


def lose_next_reply(console, method, pattern):
    """Let the next such request reach the server, and drop its reply."""

    def lose(route):
        if route.request.method != method or lost:
            return route.fallback()
        lost.append(route.fetch())
        return route.abort()

    lost = []
    console.page.route(re.compile(pattern), lose)


def test_two_tasks_edits_survive_and_are_used_together(console, tenant, paused):
    job = paused(task_names="ab")
    console.shows("No task's grader is edited")
    console.fill({"Grader": scoring(1), "Task": "b"})
    expect(console.field("Grader")).to_have_value(tasks.LETTERS)
    console.fill({"Grader": "def grade(:", "Task": "a"})
    console.page.reload()
    console.shows("a: your edit", "b: your edit")
    console.page.context.clear_cookies()
    console.fill({"API key": tenant.key})
    console.click("Sign in")
    expect(console.field("Grader")).to_have_value(scoring(1))
    console.fits()

    console.click("Resume with these graders")
    expect(console.problem("Grader")).to_contain_text("line 1")
    expect(console.field("Task")).to_have_value("b")
    assert tenant.sdk.jobs.get(job).grader_version == 1
    console.fill({"Grader": scoring(2)})
    expect(console.page.locator(".problem")).to_have_count(0)

    console.click("Fork")
    console.page.wait_for_url(re.compile(r"#/jobs/[\w-]+$"))
    assert re.search(r"from step 1, .*\na: your edit.*\nb: your edit", console.questions[-1])
    assert sources(tenant.sdk.jobs.list()[0]) == [scoring(1), scoring(2)]
    tenant.sdk.jobs.cancel(tenant.sdk.jobs.list()[0])
    console.open(f"jobs/{job.id}/review", job.id)
    console.shows("Edited, and used in a fork")
    console.click("Resume with these graders")
    console.shows("No task's grader is edited")
    resumed = tenant.sdk.jobs.get(job)
    assert (sources(resumed), resumed.grader_version) == ([scoring(1), scoring(2)], 2)


@pytest.mark.long
def test_an_edit_outlives_a_teammates_resume_and_replaces_no_grader_unseen(console, tenant, paused):
    job = paused()
    console.fill({"Grader": scoring(1)})
    tenant.sdk.jobs.wait(tenant.sdk.jobs.resume(job), timeout=120)
    console.shows("resumed without your edit", "Resume or fork the job to use it")

    def resume_first(route):
        tenant.sdk.jobs.wait(tenant.sdk.jobs.resume(job, grader=tasks.python(scoring(2))), timeout=120)
        route.continue_()

    console.page.route("**/resume", resume_first, times=1)
    console.click(RESUME)
    console.shows("is now version 2", "Your edit is kept")
    console.page.reload()
    expect(console.field("Their grader")).to_have_value(scoring(2))
    expect(console.field("Grader")).to_have_value(scoring(1))
    console.fits()
    console.click(RESUME)
    console.shows("Not resumed")
    assert sources(tenant.sdk.jobs.get(job)) == [scoring(2)]
    console.click("Keep my edit")
    expect(console.page.locator(".problem")).to_have_count(0)
    console.click(RESUME)
    expect(console.page.get_by_role("button", name="Revert")).to_have_count(0)
    assert sources(tenant.sdk.jobs.wait(job, timeout=120)) == [scoring(1)]

    tenant.sdk.jobs.resume(job, grader=tasks.python(scoring(3)))
    console.shows("which is the one shown here")
    expect(console.field("Grader")).to_have_value(scoring(3))


@pytest.mark.long
def test_an_edit_is_saved_as_its_checkbox_says_whatever_replies_are_lost(console, tenant, paused):
    tenant.sdk.graders.save("tone", tasks.python(tasks.LETTERS))
    job = paused("saved:tone")
    box = console.page.get_by_label("Save an edit as the next version of tone")
    console.fill({"Grader": scoring(1)})
    lose_next_reply(console, "PUT", "/graders/tone")
    console.click(RESUME)
    console.shows("may or may not")
    console.page.reload()
    console.shows("You saved an edit as version 2 of tone")
    expect(box).to_be_checked()
    lose_next_reply(console, "POST", "/resume$")
    console.click(RESUME)
    console.shows("Edit the grader: tone@2")
    expect(console.page.locator("aside :is(.problem, .notice)")).to_have_count(0)
    assert tenant.sdk.graders.get("tone").version == 2

    def save_first(route):
        tenant.sdk.graders.save("tone", tasks.python(scoring(3)))
        route.continue_()

    console.fill({"Grader": scoring(2)})
    console.page.route(re.compile(r"/graders/tone\?"), save_first, times=1)
    console.click(RESUME)
    console.shows("Version 3 of tone was saved meanwhile", "in place of its later version 3")
    expect(box).not_to_be_checked()
    box.check()
    console.page.reload()
    expect(box).to_be_checked()
    lose_next_reply(console, "POST", "/fork$")
    console.click("Fork")
    console.shows("may or may not")
    console.click("Fork")
    console.page.wait_for_url(re.compile(r"#/jobs/[\w-]+$"))
    fork, original = tenant.sdk.jobs.list()
    assert (fork.method["reinforcement"]["grader"]["name"], original.id) == ("tone@4", job.id)
    assert tenant.sdk.graders.get("tone").grader["source"] == scoring(2)


@pytest.mark.long
def test_a_deleted_model_is_not_offered_for_a_fork(console, tenant, paused):
    first = tenant.sdk.jobs.cancel(paused())
    job = tenant.sdk.jobs.wait(tenant.sdk.jobs.fork(first), timeout=120)
    tenant.sdk.jobs.cancel(job)
    console.open(f"jobs/{job.id}/review", job.id)
    options = console.field("Fork from").locator("option")
    console.fill({"Fork from": "0"})
    tenant.sdk.models.delete(job.starting_model)
    expect(options).to_have_text(["Choose again: step 0 is no longer kept", "Step 1"])
    console.click("Fork")
    expect(console.problem("Fork from")).to_be_visible()
    tenant.sdk.models.delete(tenant.sdk.jobs.checkpoints(job)[0].fine_tuned_model_checkpoint)
    expect(options).to_have_text(["Every model of this job has been deleted"])
    assert console.questions == []
