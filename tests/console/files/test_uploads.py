"""Choosing, uploading and checking a file on the New job page, in real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support import tasks
from tests.support.browser import MARKUP
from tests.support.reading import workbook

pytestmark = pytest.mark.services

GOOD = "prompt,city\n" + "Where?,Oslo\n" * 15
UNNAMED = "Ask,City\nWhere is it?,Oslo\n"
DATA = "Training data"


@pytest.fixture
def chooser(console, tenant):
    """The training data's chooser, on an empty New job page."""
    console.sign_in(tenant.key)
    console.open("jobs/new", "New job")
    return console.page.locator(".file-chooser").filter(has=console.field(DATA))


def upload(console, name, content, label="Upload training data"):
    content = content if isinstance(content, bytes) else content.encode()
    console.field(label).set_input_files({"name": name, "mimeType": "application/octet-stream", "buffer": content})


def read(chooser):
    """Return the id that Start would send once any check has ended, or else the reason that it would give."""
    return chooser.evaluate("chooser => chooser.checked().then(chooser.read).catch((error) => error.message)")


def hold(console, pattern):
    held = []
    console.page.route(pattern, lambda route: held.append(route), times=1)
    return held


def until_held(console, held):
    while not held:
        console.page.wait_for_timeout(50)
    return held[0]


def test_a_bad_line_past_the_preview_is_shown_in_place_and_starts_no_job(console, tenant, chooser):
    upload(console, "cases.csv", f"{GOOD}Where, then?,Oslo\n")
    expect(console.problem(DATA)).to_contain_text("Training data: line 17: has 3 cell(s), and the header has 2.")
    console.click("Start the job")
    expect(console.field(DATA)).to_have_attribute("aria-invalid", "true")
    expect(console.problem(DATA)).to_contain_text("line 17")
    assert tenant.sdk.jobs.list() == []
    upload(console, "cases.csv", GOOD)
    console.shows("Every row can be read: 15 rows.")
    expect(console.problem(DATA)).to_have_count(0)
    mended, refused = tenant.sdk.files.list()
    assert read(chooser) == mended.id
    assert b"Where, then?" in tenant.sdk.files.content(refused.id)


def test_an_unknown_prompt_column_is_chosen_after_a_reload_with_no_second_copy(console, tenant, chooser):
    upload(console, "cases.csv", UNNAMED)
    expect(console.problem(DATA)).to_contain_text("choose it under “Prompt column”")
    console.page.reload()
    prompt = chooser.get_by_label("Prompt column", exact=True)
    expect(prompt.locator("option")).to_have_text(["Automatic", "ask", "city"])
    assert "columns[" not in console.page.locator("main").inner_text()
    prompt.select_option("ask")
    console.shows("Where is it?", "Every row can be read: 1 row.")
    chooser.get_by_label("Prompt template").fill("Tell me: {{ask}}")
    console.page.reload()
    expect(chooser.get_by_label("Prompt template")).to_have_value("Tell me: {{ask}}")
    assert "not yet read with the columns below" in read(chooser)
    console.click("Use these columns", chooser)
    console.shows("Tell me: Where is it?")
    (file,) = tenant.sdk.files.list()
    assert (read(chooser), file.columns["user"]) == (file.id, "ask")


def test_after_a_refused_upload_the_earlier_file_is_not_sent(console, chooser):
    upload(console, "cases.csv", GOOD)
    assert read(chooser).startswith("file-")
    upload(console, "empty.csv", "")
    expect(console.problem(DATA)).to_contain_text("empty.csv was not uploaded. The file is empty.")
    assert "was not uploaded" in read(chooser)
    console.page.reload()
    assert "empty.csv" in read(chooser)
    upload(console, "cases.pdf", "%PDF-1.7\n")
    expect(console.problem(DATA)).to_contain_text("Training data: this is a PDF, not a dataset.")


@pytest.mark.long
def test_a_workbook_is_read_by_sheet_and_a_second_sheet_gets_a_copy(console, tenant, chooser):
    sheets = {name: [["Topic", "Question"], [MARKUP, f"Why {name}?"]] for name in ("Train", "Test")}
    chooser.get_by_text("Name the columns").click()
    chooser.get_by_label("Prompt template").fill("On {{topic}}:\n{{question}}")
    upload(console, "cases.xlsx", workbook(**sheets))
    expect(console.problem(DATA)).to_contain_text("set “Sheet” to “Test”")
    chooser.get_by_label("Sheet").select_option("Train")
    console.shows("Row 2", f"On {MARKUP}:", "Why Train?")
    console.fits()
    training = read(chooser)
    console.fill({"Validation data": training})
    other = console.page.locator(".file-chooser").filter(has=console.field("Validation data"))
    other.get_by_text("Name the columns").click()
    other.get_by_label("Sheet").select_option("Test")
    console.click("Make a copy with these columns")
    expect(other).to_contain_text("Why Test?")
    sheet_of = {file.id: file.columns["sheet"] for file in tenant.sdk.files.list()}
    assert sheet_of == {training: "Train", read(other): "Test"}


@pytest.mark.long
def test_a_late_reply_does_not_replace_a_later_choice(console, tenant, chooser):
    upload(console, "first.csv", GOOD)
    first = read(chooser)
    held = hold(console, "**/check?*")
    upload(console, "bad.csv", f"{GOOD}a,b,c\n")
    check = until_held(console, held)
    assert "still being checked" in chooser.evaluate("c => Promise.resolve().then(c.read).catch((e) => e.message)")
    held = hold(console, "**/v1/files")
    upload(console, "slow.csv", GOOD)
    sending = until_held(console, held)
    chooser.evaluate("(chooser, id) => chooser.choose(id)", first)
    check.continue_()
    sending.continue_()
    assert read(chooser) == first
    expect(console.problem(DATA)).to_have_count(0)


@pytest.mark.long
def test_a_check_follows_the_method_and_is_repeated_after_an_outage(console, chooser):
    console.page.route("**/check?*", lambda route: route.abort(), times=1)
    upload(console, "cases.csv", GOOD)
    expect(console.problem(DATA)).to_contain_text("The server did not answer")
    console.click("Check again")
    console.shows("Every row can be read")
    console.fill({"Method": "supervised"})
    expect(console.problem(DATA)).to_contain_text("choose it under “Answer column”")
    chooser.get_by_label("Answer column").select_option("city")
    assert read(chooser).startswith("file-")


@pytest.mark.long
def test_a_file_that_changes_elsewhere_is_refused(console, tenant, chooser):
    upload(console, "cases.csv", GOOD)
    file_id = read(chooser)
    tenant.sdk.files.update(file_id, columns={"user": "city"})
    assert "not yet read with the columns below" in read(chooser)
    console.click("Undo the changes", chooser)
    assert read(chooser) == file_id
    tenant.sdk.files.delete(file_id)
    assert read(chooser) == "this file has been deleted."


@pytest.mark.long
def test_a_file_older_than_the_newest_200_can_be_chosen(console, tenant):
    oldest, *_ = (tenant.sdk.files.upload(tasks.rows(1)).id for _ in range(201))
    console.sign_in(tenant.key)
    console.open("jobs/new", "New job")
    console.click("List older files too")
    console.fill({DATA: oldest})
    console.shows("row 0")
    console.page.reload()
    expect(console.field(DATA).locator("option:checked")).to_contain_text("rows.jsonl")
    expect(console.field(DATA)).to_have_value(oldest)


@pytest.mark.long
def test_columns_go_to_a_mended_upload_and_not_to_an_unrelated_one(console, tenant, chooser):
    upload(console, "cases.csv", "ask,batch_size\nWhere?,1\na,b,c\n")
    assert "This line has: ask, batch_size." in read(chooser)
    chooser.get_by_label("Prompt column").select_option("ask")
    assert "line 3" in read(chooser)
    for name, content, columns in [("mended.csv", UNNAMED, "ask"), ("other.csv", GOOD, None)]:
        upload(console, name, content)
        assert (tenant.sdk.files.get(read(chooser)).columns or {}).get("user") == columns


@pytest.mark.long
def test_a_template_survives_a_choice_from_the_menu_and_its_errors_name_it(console, tenant, chooser):
    file = tenant.sdk.files.upload([{"ask": "Where?"}])
    console.page.reload()
    template = chooser.get_by_label("Prompt template")
    chooser.get_by_text("Name the columns").click()
    template.fill("Say {{ask}}")
    console.fill({DATA: file.id})
    expect(template).to_have_value("Say {{ask}}")
    console.click("Use these columns", chooser)
    console.shows("Say Where?")

    upload(console, "cases.csv", UNNAMED)
    read(chooser)
    template.fill("{{town}}")
    console.click("Use these columns", chooser)
    expect(console.problem(DATA)).to_contain_text("Use only those names in “Prompt template”.")
    template.fill("{{city}}")
    chooser.get_by_label("Prompt column").select_option("ask")
    expect(console.problem("Prompt template")).to_contain_text("Set that to “Automatic”.")
    chooser.get_by_label("Prompt column").select_option("")
    assert tenant.sdk.files.get(read(chooser)).columns["template"] == "{{city}}"


@pytest.mark.long
def test_a_change_of_columns_is_an_error_only_if_it_was_not_made(console, chooser):
    def lose_reply(route):
        route.fetch()
        route.abort()

    upload(console, "cases.csv", UNNAMED)
    read(chooser)
    console.page.route("**/v1/files/file-*", lambda route: route.abort(), times=1)
    chooser.get_by_label("Prompt column").select_option("ask")
    console.shows("The server did not answer")
    console.page.route("**/v1/files/file-*", lose_reply, times=1)
    console.click("Use these columns", chooser)
    console.shows("Every row can be read")
    expect(chooser.locator(".problem")).to_have_count(0)
