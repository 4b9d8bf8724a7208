"""The pages of saved graders, and the chooser of a grader, in real Chromium."""

import zipfile

import pytest
from playwright.sync_api import expect

from tests.support import tasks
from tests.support.browser import MARKUP

pytestmark = pytest.mark.services
DEFINITION = "Grader's definition"


def returning(value):
    return f"def grade(sample, item):\n    return {value}\n"


def make_folder(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


def test_an_edit_is_kept_and_is_not_saved_over_a_version_that_was_saved_meanwhile(console, tenant):
    console.sign_in(tenant.key)
    console.open("graders", "Graders")
    console.fill({"Name": "tone", DEFINITION: "def grade("})
    console.click("Save the grader")
    expect(console.problem(DEFINITION)).to_contain_text("line 1: syntax error")
    console.fill({"Grader": "json", DEFINITION: '{"type": "http", "endpoint": "absent"}'})
    console.click("Save the grader")
    expect(console.problem(DEFINITION)).to_contain_text("No endpoint has the name")
    console.fill({"Grader": "python", DEFINITION: returning(0.1)})
    console.click("Save the grader")
    console.shows("Version 1, the latest")

    console.fill({DEFINITION: returning(0.3)})
    tenant.sdk.graders.save("tone", tasks.python(returning(0.2)))
    console.click("Save as a new version")
    console.shows("Version 2 of tone was saved meanwhile", "This is not the latest version")
    console.open("graders", "Graders")
    expect(console.field("Name")).to_have_value("")
    console.open("graders/tone", "tone")
    expect(console.field(DEFINITION)).to_have_value(returning(0.3))
    assert tenant.sdk.graders.get("tone").version == 2
    console.field("Save this in place of version 2, which is newer").check()
    console.click("Save as a new version")
    console.shows("Version 3, the latest")
    assert tenant.sdk.graders.get("tone").grader["source"] == returning(0.3)
    assert console.page.evaluate("localStorage.length") == 0
    expect(console.page.get_by_role("link", name="New job")).to_have_attribute("href", "#/jobs/new?grader=tone")
    console.fits()


@pytest.mark.long
def test_a_grader_is_tried_audited_and_deleted_but_not_replaced_by_a_namesake(console, tenant):
    source = "def grade(sample, item):\n    print(sample['output_text'])\n    return item['at'] / 1000\n"
    tenant.sdk.graders.save("tone", tasks.python(source))
    file = tenant.sdk.files.upload(tasks.rows(3))
    console.sign_in(tenant.key)
    console.open("graders", "Graders")
    console.fill({"Name": "tone"})
    console.click("Save the grader")
    expect(console.problem("Name")).to_contain_text("there is a grader named tone already")

    console.open("graders/tone", "tone")
    console.fill({"Answer": MARKUP, "Row": '{"at": 2'})
    console.click("Try")
    expect(console.problem("Row")).to_contain_text("not valid JSON")
    console.fill({"Row": '{"at": 2}', "Data": file.id})
    console.click("Try")
    console.shows("Score 0.002", MARKUP)
    console.click("Audit")
    console.shows("on 3 rows")
    console.fits()
    console.fill({DEFINITION: returning(1)})
    for stale in ("Score 0.002", "on 3 rows"):
        expect(console.page.locator("main")).not_to_contain_text(stale)
    console.fill({"Grader": "json", DEFINITION: '{"type": "length"}'})
    console.click("Try")
    expect(console.problem(DEFINITION)).to_contain_text("give max_words")

    console.page.route("**/v1/graders/tone", lambda route: route.abort())  # so the page misses the next version
    tenant.sdk.graders.save("tone", tasks.python(returning(0)))
    console.click("Delete")
    console.shows("Version 2 of tone was saved meanwhile, so nothing was deleted")
    console.page.unroute("**/v1/graders/tone")
    console.shows("This is not the latest version")
    console.click("Delete")
    console.shows("No saved graders yet")
    assert "every version up to 2" in console.questions[-1]


def test_a_folder_is_uploaded_as_the_sdk_uploads_it(console, server, tenant, tmp_path):
    files = {
        "grader.py": "\ufeffimport rules\r\ndef brief(completions, **kwargs):\r\n    return [rules.VALUE]\r\n",
        "rules.py": "VALUE = float(open('données/value.txt').read())\n",
        "données/value.txt": "0.25",
        "sub/grader.py": "",
        "requirements.txt": "# none\n",
        **dict.fromkeys([".env", ".git/config", "sub/__pycache__/a.pyc", "env/pyvenv.cfg", "env/lib/a.py"], "x"),
    }
    folder = make_folder(tmp_path / "rules.v2", files)
    picker = console.field("Grader's folder")
    console.sign_in(tenant.key)
    console.open("graders", "Graders")
    console.fill({"Name": "picked", "Grader": "folder"})
    picker.set_input_files(folder)
    console.shows("Uploaded rules.v2: 5 files, with 5 more left out")
    picker.set_input_files(make_folder(tmp_path / "bad", {"grader.py": returning(1), "requirements.txt": "-e ."}))
    console.shows("requirements.txt, line 1")
    console.click("Save the grader")
    expect(console.problem("Grader's folder")).to_contain_text("requirements.txt, line 1")
    assert tenant.sdk.graders.list() == []

    picker.set_input_files(folder)
    console.shows("Uploaded rules.v2")
    console.page.reload()
    console.shows("Uploaded rules.v2", "Its reward functions are brief")
    console.click("Save the grader")
    console.shows("Version 1, the latest")
    picked, sent = tenant.sdk.graders.get("picked").grader, tenant.sdk.graders.save("sent", folder).grader
    assert picked | {"name": "", "bundle": ""} == sent | {"name": "", "bundle": ""}
    assert tenant.sdk.graders.run(picked, "an answer").reward == 0.25

    def stored(grader):
        (path,) = server.folder.rglob(f"{grader['bundle']}/content")
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    assert stored(picked) == stored(sent) and len(stored(picked)) == 4


@pytest.mark.long
def test_a_saved_grader_is_used_at_the_version_that_the_menu_showed(console, tenant):
    tenant.sdk.graders.save("short", {"type": "length", "max_words": 1})
    file = tenant.sdk.files.upload(tasks.rows(1))
    console.sign_in(tenant.key)
    console.open("evaluations", "Evaluations")
    console.fill({"Baseline": tasks.MODEL, "Held-out data": file.id, "Grader": "json", DEFINITION: '{"type": '})
    console.fill({"Grader": "saved:short"})
    tenant.sdk.graders.save("short", {"type": "length", "max_words": 2})
    console.page.reload()
    expect(console.field("Grader").locator(":checked")).to_have_text("short, version 1 (the latest is 2)")
    console.fill({"Grader": "json"})
    expect(console.field(DEFINITION)).to_have_value('{"type": ')
    console.fill({"Grader": "saved:short"})
    tenant.sdk.graders.save("short", {"type": "length", "max_words": 3})
    console.click("Evaluate")
    console.page.get_by_role("link", name="short, version 2").click()
    console.shows("This is not the latest version")
    assert '"max_words": 2' in console.field(DEFINITION).input_value()
    assert tenant.sdk.evaluations.list()[0].settings["grader"]["max_words"] == 2


@pytest.mark.long
def test_a_read_key_sees_the_source_and_is_offered_no_change(console, tenant, outside):
    tenant.sdk.graders.save("tone", {"type": "multi", "graders": {MARKUP: tasks.python(returning(0.25))}})
    console.sign_in(tenant.sdk.keys.create("viewer", scope="read").api_key)
    for path, title, text in [
        ("graders", "Graders", "tone"),
        ("graders/tone", "tone", "return 0.25"),
        ("graders/tone?version=2", "tone", "tone has no version 2"),
        ("graders/other", "other", "No grader is saved under this name"),
        ("endpoints", "Endpoints", outside.url),
        ("evaluations", "Evaluations", "No evaluations yet"),
    ]:
        console.open(path, title)
        console.shows(text)
        expect(console.page.locator("main :is(button, .button, input, textarea)")).to_have_count(0)
        console.fits()
