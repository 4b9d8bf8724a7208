"""Jobs with tasks, folders and environments, and a whole job by keyboard. In real Chromium."""

import json

import pytest
from playwright.sync_api import expect

from tests.support import desk, tasks, tiny

pytestmark = [pytest.mark.services, pytest.mark.long]


def write_folder(path, **files):
    path.mkdir()
    for name, text in files.items():
        (path / f"{name}.py").write_text(text)
    return path


def test_one_job_trains_on_a_graders_folder_and_on_python_folder_and_http_environments(
    form, server, tenant, tiny_entry, outside, tmp_path
):
    changes = {"id": "test/kinds", "chat_template": tiny.TOOL_TEMPLATE, "context_length": 1024}
    server.add_untried(tiny_entry.model_copy(update=changes))
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
    outside.answer = lambda body: (200, {"tools": tools, "reward": True if body["action"] == "describe" else 0.5})
    tenant.sdk.endpoints.set("desk", url=outside.url)
    episodes = tenant.sdk.files.upload([desk.ITEM]).id
    form.page.reload()
    form.fill({"Start from": "test/kinds", "Grader": "folder", "Answers per prompt": "2"})
    grader = write_folder(tmp_path / "letters", grader="from letters import grade", letters=tasks.LETTERS)
    form.field("Grader's folder").set_input_files(grader)
    form.shows("Uploaded letters")
    folder = write_folder(tmp_path / "desk", environment=f"import helper\n{desk.SOURCE}", helper="")
    for number, kind in enumerate(["python", "folder", "http"], start=2):
        form.click("Add a task")
        task = form.page.get_by_role("region", name=f"Task {number}")
        for label, value in {"Training data": episodes, "Environment": kind, "Grader": "environment"}.items():
            task.get_by_label(label, exact=True).select_option(value)
    form.field("Environment's source").nth(1).fill(desk.SOURCE)
    form.field("Environment's folder").nth(2).set_input_files(folder)
    form.field("HTTP service").nth(3).fill("endpoint:desk")
    form.shows("Uploaded desk")
    form.fits()
    form.click("Start the job")
    form.shows("succeeded")
    (job,) = tenant.sdk.jobs.list()
    first, *others = job.method["reinforcement"]["tasks"]
    environments = [each["environment"] for each in others]
    assert [(each["type"], "bundle" in each) for each in environments] == [
        ("python", False),
        ("python", True),
        ("http", False),
    ]
    assert "bundle" in first["grader"] and environments[2]["endpoint"] == "desk"


def test_a_whole_job_by_keyboard_alone(console, tenant, tmp_path):
    page, keyboard = console.page, console.page.keyboard

    def tab_to(target):
        expect(target).to_be_visible()
        for _ in range(200):
            if target.evaluate("node => node === document.activeElement"):
                return
            keyboard.press("Tab")
        pytest.fail(f"Tab never reaches {target}")

    def press(role, name):
        tab_to(page.get_by_role(role, name=name, exact=True).first)
        keyboard.press("Enter")

    def type_into(label, text):
        tab_to(console.field(label))
        keyboard.press("Control+a")
        keyboard.type(text)

    (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tasks.rows(4)))
    page.goto(f"{console.url}/console")
    expect(console.field("API key")).to_be_focused()
    keyboard.type(f"{tenant.key}\n")
    press("link", "New job")
    tab_to(console.field("Start from"))
    keyboard.type("tiny")
    expect(console.field("Start from")).to_have_value(tasks.MODEL)
    tab_to(console.field("Upload training data"))
    with page.expect_file_chooser() as picking:
        keyboard.press("Space")
    picking.value.set_files(path)
    console.shows("row 0")
    type_into("Grader's definition", tasks.LETTERS)
    for label, text in {"Steps": "2", "Longest answer, in tokens": "8", "Steps between reviews": "1"}.items():
        type_into(label, text)
    press("button", "Start the job")
    console.shows("paused for you to review")
    press("link", "Review")
    press("button", "Bad")
    expect(page.get_by_role("button", name="Bad", exact=True).first).to_have_attribute("aria-pressed", "true")
    tab_to(page.get_by_role("button", name="Resume").first)
    keyboard.press("Enter")
    console.shows("succeeded")
    (job,) = tenant.sdk.jobs.list()
    assert [mark.label for mark in tenant.sdk.jobs.marks(job)] == ["bad"]
