"""The Files page and a file's own page, in real Chromium."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support import tasks
from tests.support.browser import MARKUP

pytestmark = pytest.mark.services


def test_a_file_is_uploaded_given_its_columns_downloaded_and_deleted(console, tenant):
    name = f"{MARKUP}.csv"
    content = b"Ask,City\nWhere is it?,Oslo\n"
    console.sign_in(tenant.key)
    console.open("files", "Files")
    console.field("Upload a file").set_input_files({"name": name, "mimeType": "text/csv", "buffer": content})
    console.shows("Line 1: no header has a column", "No job, evaluation or schedule uses this file.")
    console.fill({"Prompt column": "ask"})
    console.shows("Where is it?", "Every row can be read: 1 row.")
    console.fits()
    (file,) = tenant.sdk.files.list()
    expect(console.page.get_by_role("link", name="New job")).to_have_attribute("href", f"#/jobs/new?file={file.id}")
    with console.page.expect_download() as download:
        console.click("Download")
    assert Path(download.value.path()).read_bytes() == content
    console.click("Delete")
    console.shows("No files yet.")
    assert console.questions[0].endswith("for good? No job or evaluation uses it.")
    console.open(f"files/{file.id}", "No such file")


@pytest.mark.long
def test_a_used_file_names_its_jobs_and_keeps_its_columns(console, tenant):
    job = tasks.start(tenant, max_steps=2, review_every=1, suffix="letters")
    assert tenant.sdk.jobs.wait(job).status == "paused"
    console.sign_in(tenant.key)
    console.open(f"files/{job.training_file}", "rows.jsonl")
    expect(console.page.get_by_role("link", name="Job letters")).to_have_attribute("href", f"#/jobs/{job.id}")
    console.click("Delete")
    console.shows(f"cannot be deleted while it is needed by the job letters ({job.id})")
    tenant.sdk.jobs.cancel(job)
    console.shows("cancelled")
    console.page.get_by_text("Name the columns").click()
    console.fill({"System column": "at"})
    console.click("Make a copy with these columns")
    console.shows("No job, evaluation or schedule uses this file.")
    copy, original = tenant.sdk.files.list()
    assert (copy.columns["system"], original.columns) == ("at", None)
    console.open("files", "Files")
    console.fits()
    console.click("Delete", console.page.get_by_role("row").filter(has_text=original.id))
    expect(console.page.locator("tbody tr")).to_have_count(1)
    assert "It was used by 1 job, whose results and models stay." in console.questions[0]


@pytest.mark.long
def test_a_read_key_sees_files_and_is_offered_no_change(console, tenant):
    file = tenant.sdk.files.upload(tasks.rows(8))
    console.sign_in(tenant.sdk.keys.create("reader", scope="read").api_key)
    console.open(f"files/{file.id}", "rows.jsonl")
    console.shows("Every row can be read: 8 rows.")
    console.page.get_by_text("Name the columns").click()
    expect(console.field("Prompt column")).to_be_disabled()
    expect(console.page.locator("main").get_by_role("button")).to_have_text(["Download"])
    tenant.sdk.files.delete(file.id)
    console.shows("No such file")


@pytest.mark.long
def test_a_failed_job_sends_its_user_to_the_files_columns(console, tenant):
    file = tenant.sdk.files.upload([{"ask": "Where?", "group_size": 2}])
    job = tenant.http.post("/v1/fine_tuning/jobs", json=tasks.job_body(file.id)).raise_for_status().json()
    console.sign_in(tenant.key)
    console.page.goto(f"{console.url}/console#/jobs/{job['id']}")
    console.shows(
        "Training data, line 1: no column is known to hold the prompt. The row has: ask, group_size.",
        "choose it under “Prompt column”. To do so, open the file under Files",
    )
    assert "columns[" not in console.page.locator("main").inner_text()
    console.open(f"files/{file.id}", "rows.jsonl")
    console.fill({"Prompt column": "ask"})
    console.shows("Every row can be read")
