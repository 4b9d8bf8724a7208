"""A job from its upload to its fork, in real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support import tasks
from tests.support.browser import MARKUP

pytestmark = pytest.mark.services

LENIENT = "def grade(sample, item):\n    return len(sample['output_text']) / 100\n"


def test_a_job_goes_from_a_spreadsheet_through_review_to_a_fork(console, tenant, tmp_path):
    page = console.page
    (path := tmp_path / "rows.csv").write_text(f"Question,answer\r\n{MARKUP},b\r\nrow 2,c\r\n", "utf-8-sig")
    console.sign_in(tenant.key)
    console.open("jobs/new", "New job")
    console.field("Upload training data").set_input_files(path)
    console.shows("This line has: question, answer")
    console.field("Prompt column").first.select_option("question")
    console.click("Use these columns")
    console.shows(MARKUP)
    console.fill({"Start from": tasks.MODEL, "Grader's definition": "def grade(", "Name": "first try"})
    console.click("Audit the grader")
    console.shows("syntax error")
    console.fill({"Grader's definition": LENIENT, "Steps": "3", "Prompts per step": "2", "Steps between reviews": "2"})
    console.click("Audit the grader")
    console.shows("loophole")
    console.fill({"Longest answer, in tokens": "8", "Other hyperparameters": "lora_rnak=4"})
    console.click("Estimate")
    console.shows("lora_rnak: this parameter is not supported")
    console.fill({"Other hyperparameters": "lora_rank=4", "Base weights": "8"})
    console.click("Estimate")
    console.shows("about $")
    console.fits()
    page.get_by_role("button", name="Start the job").dblclick()
    console.shows("paused for you to review", "Training reward", "of about $", "8 bits")
    (job,) = tenant.sdk.jobs.list()
    expect(page.locator("polyline").first).to_be_attached()
    console.fits()

    page.get_by_role("link", name="Review").click()
    console.shows("Step 2, line", MARKUP)
    console.click("Earlier step")
    console.shows("Step 1, line")
    for sort in ("lowest", "highest"):
        console.fill({"Show": sort})
        expected = tenant.sdk.jobs.rollouts(job, step=1, sort=sort)
        expect(page.locator(".card .score")).to_have_text([f"{each.score:.2f}" for each in expected])
    bad = page.get_by_role("button", name="Bad").first
    bad.press("Enter")
    expect(bad).to_have_attribute("aria-pressed", "true")
    expect(bad).to_be_focused()
    assert [(each.id, each.label) for each in tenant.sdk.jobs.marks(job)] == [(expected[0].id, "bad")]
    console.click("Audit")
    console.shows("1 marked example")

    console.fill({"Grader": LENIENT.replace("/ 100", "/ -100")})
    console.click("Rescore")
    expect(page.locator(".card .score").first).to_have_text(f"{expected[0].score:.2f} → {-expected[0].score:.2f}")
    console.fits()
    console.field("Grader").press("Enter")
    expect(page.locator("main")).not_to_contain_text("Scores changed")
    expect(page.locator(".card .score").first).to_have_text(f"{expected[0].score:.2f}")
    console.click("Resume with this grader")
    console.shows("succeeded")
    assert "/ -100" in tenant.sdk.jobs.graders(job)[-1].grader["source"]
    console.fill({"Fork from": "0"})
    console.click("Fork")
    console.shows("Forked from")
    console.click("Cancel job")
    console.shows("cancelled")
    assert [each.forked_from for each in tenant.sdk.jobs.list()] == [job.id, None]
