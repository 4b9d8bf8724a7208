"""Starting a job with a JSON schema from the console, in real Chromium."""

import json

import pytest

from tests.support import tasks

pytestmark = [pytest.mark.services, pytest.mark.long]


def test_a_job_starts_with_a_schema_and_its_page_shows_it(console, tenant, tmp_path):
    console.sign_in(tenant.key)
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in tasks.rows(2)))
    console.open("jobs/new", "New job")
    console.field("Upload training data").set_input_files(path)
    console.shows("row 0")
    console.fill({"Start from": tasks.MODEL, "Grader's definition": tasks.LETTERS, "Steps": "1", "JSON schema": "{"})
    console.click("Start the job")
    console.shows("JSON schema: this is not JSON")
    console.fill({"JSON schema": '{"enum": ["<b>Oslo</b>", "Leeds"]}'})
    console.page.screenshot(path=tmp_path / "new.png", full_page=True)
    console.click("Start the job")
    console.page.get_by_text("Response format", exact=True).click()
    console.shows("<b>Oslo</b>", "Send it as the response_format")
    console.fits()
    console.page.screenshot(path=tmp_path / "job.png", full_page=True)
