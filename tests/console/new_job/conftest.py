import pytest
from playwright.sync_api import expect

from tests.support import tasks


@pytest.fixture
def rows(tenant):
    """The id of a stored file with eight rows."""
    return tenant.sdk.files.upload(tasks.rows(8)).id


@pytest.fixture
def form(console, tenant, rows):
    """The console, on a New job page that is filled in for a job of one short step."""
    console.sign_in(tenant.key)
    console.open("jobs/new", "New job")
    console.fill({"Start from": tasks.MODEL, "Name": "typed", "Training data": rows})
    console.fill({"Grader's definition": tasks.LETTERS, "Steps": "1", "Longest answer, in tokens": "4"})
    expect(console.page.get_by_text("row 0").first).to_be_visible()
    return console
