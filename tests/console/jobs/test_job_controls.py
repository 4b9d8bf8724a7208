"""A job's buttons, budget and links, above all on a page that is out of date. In real Chromium."""

from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.support import tasks
from tests.support.alarm_cases import pair
from tests.support.charges import charge
from tests.support.played import PlayedJob
from tunery.trainer_jobs.jobs.tables import JobRow

pytestmark = pytest.mark.services


@pytest.fixture
def job(staged, stage):
    job = PlayedJob(stage, staged.client)
    job.report(1, [pair(1)])
    return job


@contextmanager
def stale(console):
    """Stop the page's polling, as a browser does for a tab in the background."""
    hide = "(value) => Object.defineProperty(document, 'hidden', {value, configurable: true})"
    console.page.evaluate(hide, True)
    console.page.wait_for_timeout(500)  # for a poll that had already begun
    yield
    console.page.evaluate(hide, False)


@pytest.mark.long
def test_a_stale_resume_does_not_skip_a_later_pause_and_its_error_goes_with_that_pause(staged, stage, job):
    job.pause_at(1)
    staged.open(f"jobs/{job.id}", job.id)
    with stale(staged):
        job.resume()
        job.report(2, [pair(2)])
        job.pause_at(2)
        staged.click("Resume")
        staged.shows("has paused again at step 2", "2 of 40")
    assert stage.job(job.id).paused_for == "review"
    job.resume()
    staged.shows("running")
    expect(staged.page.locator(".problem")).to_have_count(0)


@pytest.mark.long
@pytest.mark.parametrize(("button", "refusal"), [("Pause", "cannot pause"), ("Cancel job", "nothing to cancel")])
def test_a_press_on_a_job_that_has_ended_shows_how_it_ended(staged, stage, job, button, refusal):
    staged.open(f"jobs/{job.id}", job.id)
    with stale(staged):
        stage.finish(job.id)
        staged.click(button)
        staged.shows(refusal)
        expect(staged.page.locator(".heading .badge")).to_have_text("succeeded")


@pytest.mark.long
def test_a_pause_whose_reply_is_lost_is_no_failure(staged, stage, job):
    def pause_and_lose_the_reply(route):
        stage.change(JobRow, job.id, paused_for="request")
        route.abort()

    staged.open(f"jobs/{job.id}", job.id)
    staged.page.route("**/pause", pause_and_lose_the_reply)
    staged.click("Pause")
    staged.shows("will pause when this step ends")
    staged.page.wait_for_timeout(500)
    expect(staged.page.locator(".problem")).to_have_count(0)
    staged.open("jobs", "Jobs")
    staged.shows("pausing on request")


@pytest.mark.long
def test_the_budget_follows_the_job_and_only_a_typed_one_is_sent(staged, stage, job):
    stage.change(JobRow, job.id, budget_micros=0)
    job.pause_at(1, "budget")
    staged.open(f"jobs/{job.id}", job.id)
    staged.click("Resume")
    expect(staged.page.locator(".problem")).to_contain_text("Raise the budget on the job's page")
    with stale(staged):
        stage.change(JobRow, job.id, budget_micros=5_000_000)
        staged.click("Set budget")
        expect(staged.field("Budget in dollars")).to_have_value("5")
    staged.shows("paused at its old budget, and can be resumed")
    expect(staged.page.locator(".problem")).to_have_count(0)
    staged.fill({"Budget in dollars": "7"})
    stage.change(JobRow, job.id, budget_micros=6_000_000)
    staged.shows("once it has cost $6.00")
    staged.click("Set budget")
    staged.shows("once it has cost $7.00")
    assert stage.job(job.id).budget_micros == 7_000_000


@pytest.mark.parametrize(
    ("tab", "button"), [("", "Resume"), pytest.param("/review", "Resume with this grader", marks=pytest.mark.long)]
)
def test_a_refusal_by_a_cap_goes_when_the_cap_is_raised(staged, stage, job, tab, button):
    charge(stage.platform.db, stage.job(job.id).tenant_id, 2)
    staged.client.patch("/v1/billing", json={"monthly_cap_micros": 1_000_000}).raise_for_status()
    job.pause_at(1, "monthly_cap")
    staged.open(f"jobs/{job.id}{tab}", job.id)
    staged.shows("A monthly cap is used up")
    staged.click(button)
    expect(staged.page.locator(".problem")).to_contain_text("cap")
    staged.client.patch("/v1/billing", json={"monthly_cap_micros": None}).raise_for_status()
    staged.shows("no longer stops it, and can be resumed")
    expect(staged.page.locator(".problem")).to_have_count(0)


@pytest.mark.long
def test_the_settings_lead_to_the_jobs_files_and_saved_grader(console, tenant):
    tenant.sdk.graders.save("tone", tasks.python(tasks.LETTERS))
    job = tenant.sdk.jobs.cancel(tasks.start(tenant, grader="saved:tone", validation=tasks.rows(2)))
    tenant.sdk.files.delete(job.validation_file)
    filename = tenant.sdk.files.get(job.training_file).filename
    console.sign_in(tenant.key)
    for link, title in [(filename, filename), ("tone@1", "tone")]:
        console.open(f"jobs/{job.id}", job.id)
        console.shows(f"{job.validation_file} (deleted)")
        console.page.get_by_role("link", name=link).click()
        expect(console.page.locator("h1")).to_have_text(title)
