"""The New job page's validation share, in real Chromium."""

import pytest

from tests.support import tasks

pytestmark = [pytest.mark.services, pytest.mark.long]


def test_a_job_is_estimated_and_started_with_a_validation_share(console, tenant, tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("prompt,completion\n" + "".join(f"row {number},yes\n" for number in range(10)))
    console.sign_in(tenant.key)
    console.open("jobs/new", "New job")
    console.fill({"Start from": tasks.MODEL, "Method": "supervised", "Steps": "1", "Validation share": "20"})
    console.field("Upload training data").set_input_files(path)
    console.shows("row 0")
    console.click("Estimate")
    console.shows("Validation share: must be less than 1")
    console.fill({"Validation share": "0.2"})
    console.click("Estimate")
    console.shows("about $")
    console.fits()
    console.page.screenshot(path=tmp_path / "form.png", full_page=True)
    console.click("Start the job")
    console.shows("succeeded", "8 training row(s), 2 validation row(s)", "Validation loss", "Validation share")
