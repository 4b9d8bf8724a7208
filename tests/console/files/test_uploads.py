"""Uploading and previewing a file, in real Chromium."""

import pytest

from tests.support.browser import MARKUP
from tests.support.reading import workbook

pytestmark = pytest.mark.services


def test_a_workbook_is_previewed_with_a_template(console, tenant, tmp_path):
    sheet = [["Topic", "Question"], [MARKUP, "Why?"]]
    (path := tmp_path / "cases.xlsx").write_bytes(workbook(Train=sheet, Test=sheet))
    console.sign_in(tenant.key)
    console.open("jobs/new", "New job")
    console.page.get_by_text("Name the columns").first.click()
    console.field("Prompt template").first.fill("On {{topic}}:\n{{question}}")
    console.field("Upload training data").set_input_files(path)
    console.shows("columns[sheet]=Test")
    console.field("Sheet").first.fill("Test")
    console.click("Upload with these columns")
    console.shows(f"On {MARKUP}:")
    console.fits()
    assert tenant.sdk.files.list()[0].columns["template"] == "On {{topic}}:\n{{question}}"
