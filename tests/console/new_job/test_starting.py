"""The New job page keeps what is typed, refuses in place, and starts one job. In real Chromium."""

import json

import pytest
from playwright.sync_api import expect

from tests.support import tasks

pytestmark = pytest.mark.services

JOBS = "**/v1/fine_tuning/jobs"
BROKEN = "def grade(sample, item):\n    return item['missing']\n"


def lose_the_next_reply(page):
    def lose(route):
        route.fetch()
        route.abort()

    page.route(JOBS, lose, times=1)


def task(console, number):
    return console.page.get_by_role("region", name=f"Task {number}")


def test_start_is_refused_in_place_for_a_bad_row_and_for_a_grader_that_cannot_work(form, tenant, rows, tmp_path):
    lines = [f"row {number},{'a,b' if number == 17 else 'a'}\n" for number in range(2, 30)]
    (path := tmp_path / "rows.csv").write_text("prompt,answer\n" + "".join(lines))
    form.field("Upload training data").set_input_files(path)
    form.click("Start the job")
    expect(form.problem("Training data")).to_contain_text("17")
    form.fill({"Training data": rows})
    for source, reason in [("import no_such_module", "no_such_module"), (BROKEN, "failed on every answer")]:
        form.fill({"Grader's definition": source})
        form.click("Start the job")
        expect(form.problem("Grader's definition")).to_contain_text(reason)
    form.click("Audit the grader")
    form.shows("The grader failed on")
    form.click("Start the job")
    expect(form.problem("Grader's definition")).to_contain_text("failed on every answer in the audit")
    form.fill({"Grader's definition": tasks.LETTERS})
    expect(form.page.locator("main")).not_to_contain_text("failed on")
    assert tenant.sdk.jobs.list() == []


@pytest.mark.long
def test_a_grader_that_fails_on_made_up_answers_can_be_started_anyway(form, tenant):
    anyway = form.page.get_by_role("button", name="Start anyway")
    form.fill({"Grader's definition": BROKEN})
    form.click("Start the job")
    expect(anyway).to_be_visible()
    form.fill({"Name": "edited"})
    expect(anyway).to_be_hidden()
    form.click("Audit the grader")
    form.shows("The grader failed on")
    form.click("Start the job")
    expect(anyway).to_be_visible()
    assert tenant.sdk.jobs.list() == []
    anyway.click()
    expect(form.page.locator("h1")).to_have_text("edited")


@pytest.mark.long
def test_every_button_puts_a_graders_error_under_the_grader_in_plain_words(form):
    judge = {"type": "score_model", "model": "nobody", "input": [{"role": "user", "content": "?"}]}
    cases = [
        ("python", "def grade(", "line 1: syntax error"),
        ("json", json.dumps(judge), "The model 'nobody' does not exist"),
        ("json", '{"type": "http", "endpoint": "gone"}', "No endpoint has the name"),
        ("json", '{"type": "multi", "graders": {"a": {"type": "length", "max_words": 0}}}', "graders.a.max_words: "),
    ]
    for kind, definition, message in cases:
        form.fill({"Grader": kind, "Grader's definition": definition})
        for button in ("Audit the grader", "Estimate", "Start the job"):
            form.click(button)
            expect(form.page.locator(".problem")).to_contain_text(f"Grader's definition: {message}")


def test_a_lost_reply_and_a_reload_make_one_job_and_back_shows_what_was_sent(form, tenant):
    lose_the_next_reply(form.page)
    form.page.get_by_role("button", name="Start the job").dblclick()
    form.shows("did not answer")
    form.page.reload()
    form.shows("will not make a second one")
    form.click("Start the job")
    expect(form.page.locator("h1")).to_have_text("typed")
    assert len(tenant.sdk.jobs.list()) == 1
    form.page.go_back()
    expect(form.field("Grader's definition")).to_have_value(tasks.LETTERS)
    form.open("jobs/new", "New job")
    expect(form.field("Name")).to_have_value("")


@pytest.mark.long
def test_an_edit_after_a_lost_reply_makes_a_second_job_only_once_the_user_knows_of_the_first(form, tenant):
    lose_the_next_reply(form.page)
    form.click("Start the job")
    form.shows("did not answer")
    form.fill({"Name": "edited"})
    form.click("Start the job")
    link = form.page.get_by_role("link", name="a job", exact=True)
    expect(link).to_be_visible()
    (job,) = tenant.sdk.jobs.list()
    expect(link).to_have_attribute("href", f"#/jobs/{job.id}")
    form.click("Start the job")
    expect(form.page.locator("h1")).to_have_text("edited")


@pytest.mark.long
def test_a_check_that_cannot_be_made_asks_before_the_job_starts(form, tenant):
    form.page.route("**/estimates?*", lambda route: route.fulfill(status=503, json={"error": {"message": "Down."}}))
    form.agrees = False
    with form.page.expect_event("dialog"):
        form.click("Start the job")
    expect(form.page.get_by_role("button", name="Start the job")).not_to_have_attribute("aria-busy", "true")
    assert "could not be checked. Down." in form.questions[0] and tenant.sdk.jobs.list() == []
    form.agrees = True
    form.click("Start the job")
    expect(form.page.locator("h1")).to_have_text("typed")


@pytest.mark.long
def test_a_check_that_takes_too_long_offers_to_start_without_it(form):
    form.page.evaluate("() => { AbortSignal.timeout = AbortSignal.timeout.bind(AbortSignal, 100); }")
    form.page.route("**/estimates?*", lambda route: None)
    form.click("Start the job")
    expect(form.page.locator("h1")).to_have_text("typed")
    assert "took more than 30 seconds" in form.questions[0]


@pytest.mark.long
def test_start_after_the_sign_in_has_ended_keeps_the_form_and_claims_no_job(form, tenant):
    form.page.route("**/estimates?*", lambda route: (form.page.context.clear_cookies(), route.fulfill(status=401)))
    form.click("Start the job")
    form.fill({"API key": tenant.key})
    form.click("Sign in")
    expect(form.field("Name")).to_have_value("typed")
    expect(form.page.locator("main")).not_to_contain_text("may exist")


def test_a_draft_of_two_tasks_survives_a_reload_the_bar_and_an_ended_sign_in(form, tenant, rows):
    page = form.page
    form.click("Add a task")
    second = {"Task name": "maths", "Environment's source": "def tool(): ...", "Turns per episode": "3"}
    task(form, 2).get_by_label("Environment", exact=True).select_option("python")
    for label, value in second.items():
        task(form, 2).get_by_label(label, exact=True).fill(value)

    def is_kept():
        for label, value in second.items():
            expect(task(form, 2).get_by_label(label, exact=True)).to_have_value(value)
        expect(form.field("Training data").first).to_have_value(rows)
        expect(form.field("Grader's definition").first).to_have_value(tasks.LETTERS)
        expect(form.field("Name")).to_have_value("typed")

    page.reload()
    is_kept()
    page.get_by_role("link", name="storage").click()
    expect(page.locator("h1")).to_have_text("Storage")
    page.go_back()
    is_kept()
    page.context.clear_cookies()
    page.reload()
    form.fill({"API key": tenant.key})
    form.click("Sign in")
    is_kept()
    form.fits()
    form.click("Discard it")
    expect(task(form, 2)).to_have_count(0)
    expect(form.field("Training data")).to_have_value("")
    assert page.evaluate("localStorage.length") == 0


@pytest.mark.long
def test_each_error_stands_under_its_own_field_in_its_own_task(form, tenant, rows):
    def refused(scope, label, value, message, under=None):
        field = scope.get_by_label(label, exact=True)
        before = field.input_value()
        field.fill(value)
        form.click("Start the job")
        problem = scope.locator(".problem")
        expect(problem).to_contain_text(f"{under or label}: {message}")
        expect(form.page.locator(".problem")).to_have_count(1)
        assert not any(word in problem.inner_text() for word in ("method.", "tasks.", "tasks[", "job.", "setting"))
        field.fill(before)

    page = form.page
    refused(page, "Name", "a/b", "may hold only")
    refused(page, "Answers per prompt", "1", "must be at least 2")
    refused(page, "Longest answer, in tokens", "9999", "must leave room")
    refused(page, "Other hyperparameters", "lora_rank=0", "lora_rank: must be at least 1")
    refused(page, "Other hyperparameters", "max_steps=2", "“Steps” is filled in too")
    refused(page, "Validation share", "20", "must be less than 1")
    refused(page, "JSON schema", '{"type": "string", "pattern": "(?<=a)b"}', "the schema cannot be enforced")
    form.click("Add a task")
    second = task(form, 2)
    second.get_by_label("Training data", exact=True).select_option(rows)
    second.get_by_label("Grader", exact=True).select_option("json")
    refused(second, "Weight", "0", "must be at least")
    refused(second, "Task name", "two words", "may hold up to 40")
    refused(second, "Task name", "task-1", "another task has this name")
    refused(second, "Task name", "b", "line 1: the grader's", under="Training data")
    judge = '{"type": "score_model", "model": %s, "input": [{"role": "user", "content": "?"}]}'
    refused(second, "Grader's definition", judge % "3", "model: ")
    refused(second, "Grader's definition", judge % '"nobody"', "")
    second.get_by_label("Evaluation grader", exact=True).select_option("math")
    refused(second, "Task name", "b", "it scores held-out prompts", under="Evaluation grader's definition")
    second.get_by_label("Evaluation grader", exact=True).select_option("")
    second.get_by_label("Environment", exact=True).select_option("openenv")
    second.get_by_label("OpenEnv server").fill("endpoint:nowhere")
    refused(second, "Turns per episode", "99", "must be at most 32")
    refused(second, "JSON schema", "{}", "an environment's episodes cannot")
    refused(second, "Task name", "b", "the chat template of test/tiny drops tools", under="OpenEnv server")
    expect(page.locator(".problem")).to_have_count(0)
    refused(second, "Text action", "say", "No endpoint has the name", under="OpenEnv server")
    assert tenant.sdk.jobs.list() == []
