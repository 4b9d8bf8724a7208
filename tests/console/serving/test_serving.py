"""A model from its deployment to its bill, in real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support import tasks
from tests.support.server import eventually

pytestmark = pytest.mark.services


def test_a_model_is_deployed_compared_named_evaluated_and_billed(console, tenant):
    page = console.page
    job = tasks.start(tenant, validation=tasks.rows(3), max_steps=24, batch_size=8, compute="dedicated")
    job = tenant.sdk.jobs.wait(job, timeout=120)
    console.sign_in(tenant.key)
    console.open("models", "Models")
    console.fits()
    page.get_by_role("link", name="Deploy", exact=True).first.click()
    console.fill({"Adapter": job.fine_tuned_model})
    console.click("Deploy")
    expect(page.locator("td .badge")).to_have_text("ready")
    console.fits()
    page.get_by_role("link", name="Try").click()
    console.fill({"Prompt": "row 1", "Longest answer, in tokens": "6"})
    console.click("Send")
    expect(page.get_by_text("First token")).to_have_count(3)
    answers = [
        tenant.sdk.chat(name, "row 1", max_tokens=6, temperature=0).text for name in (tasks.MODEL, job.fine_tuned_model)
    ]
    assert page.locator(".output .passage").all_text_contents() == [*answers, answers[1]]
    console.fits()
    console.open("deployments", "Deployments")
    console.click("Delete")
    console.shows("No deployments yet")

    console.open("aliases", "Aliases")
    for version, model in enumerate([tasks.MODEL, job.fine_tuned_model], 1):
        console.fill({"Alias": "live", "Model": model})
        console.click("Point the alias")
        expect(page.locator("td[data-label=Version]")).to_have_text(str(version))
    console.click("Roll back")
    eventually(lambda: tenant.sdk.aliases.get("live").model == tasks.MODEL)
    console.fits()

    console.open("evaluations", "Evaluations")
    console.fill({"Baseline": "live", "Candidate": job.fine_tuned_model, "Held-out data": job.validation_file})
    console.fill({"Grader's definition": tasks.LETTERS, "Longest answer, in tokens": "8"})
    console.click("Evaluate")
    console.shows("Against the first", "Line 3")
    console.fits()

    console.open("usage", "Usage")
    console.fill({"By": "job", "Dollars": "1000.10"})
    console.shows("training seconds", job.id)
    console.click("Set the cap")
    console.shows("$1,000.10")
    with page.expect_download() as download:
        console.click("Download CSV")
    assert job.id in download.value.path().read_text()
    assert tenant.sdk.billing.get().monthly_cap_micros == 1_000_100_000
    console.fits()
