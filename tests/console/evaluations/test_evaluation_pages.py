"""An evaluation's page, in real Chromium."""

import json
import sqlite3
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.support import tasks
from tests.support.browser import MARKUP
from tests.support.outside import completion

pytestmark = pytest.mark.services
GRADER = """def grade(sample, item):
    if sample["output_text"] == "old":
        return 0.5
    return 0.5 + (item["at"] - 3) / 1e4 + 0 / (item["at"] - 27)
"""


def models_and_judge(request):
    """Play two models, which answer with their own names, and a judge. The model `new` is cut off on one row."""
    if request["model"] == "judge":
        return json.dumps({"reason": f"It reads well. {MARKUP}", "result": 1})
    status, reply = completion(request["model"])
    if (request["model"], request["messages"][-1]["content"]) == ("new", "row 28"):
        reply["choices"][0]["finish_reason"] = "length"
    return status, reply


def test_rows_are_sorted_filtered_and_explained(console, tenant, outside):
    outside.answer = models_and_judge
    asking = [{"role": "user", "content": "{{ sample.output_text }}"}]
    judge = {"type": "score_model", "model": "judge", "endpoint": "outside", "input": asking}
    tenant.sdk.graders.save("close", tasks.python(GRADER))
    evaluation = tenant.sdk.evaluations.create(
        models=[{"model": name, "endpoint": "outside"} for name in ("old", "new")],
        data=tasks.rows(30, city=MARKUP),
        grader="saved:close",
        guard_rails={"tone": judge},
    )
    page = console.page
    titles = page.locator("h2", has_text="Line")
    console.sign_in(tenant.key)
    console.open(f"evaluations/{evaluation.id}", "Evaluation")
    console.shows("succeeded", "The first 25 of 30 rows", f"It reads well. {MARKUP}", "city")
    expect(page.locator(f"a[href='#/files/{evaluation.file}']")).to_be_visible()
    expect(page.locator(".score").nth(1)).to_have_text("0.4997")

    console.fill({"Sort by": "Largest gain first"})
    expect(titles.first).to_have_text("Line 30")
    console.click("Show more")
    expect(titles.last).to_have_text("Line 28")
    console.fill({"Show": "worse"})
    worse = ["Line 3", "Line 2", "Line 1", "Line 28"]
    expect(titles).to_have_text(worse)
    page.reload()
    expect(titles).to_have_text(worse)
    page.get_by_role("link", name="close, version 1").click()
    console.shows("Version 1, the latest")
    page.go_back()
    expect(titles).to_have_text(worse)
    console.fits()

    page.locator("td[data-label=Errors] a").click()
    expect(titles).to_have_text(["Line 28"])
    expect(page.locator(".card .notice")).to_contain_text("ZeroDivisionError")
    page.locator("td[data-label='Cut off'] a").click()
    expect(titles).to_have_text(["Line 29"])
    page.go_back()
    expect(titles).to_have_text(["Line 28"])


@pytest.mark.long
def test_a_mistake_is_shown_at_its_field_before_an_evaluation_exists_and_back_shows_what_was_sent(console, tenant):
    definition = "Grader's definition"
    file = tenant.sdk.files.upload(tasks.rows(2))
    tenant.sdk.aliases.set("live", tasks.MODEL)
    console.sign_in(tenant.key)
    console.open("evaluations", "Evaluations")
    console.fill({"Baseline": tasks.MODEL, "Candidate": "live", "Held-out data": file.id, definition: "import absent"})
    console.click("Evaluate")
    expect(console.problem(definition)).to_contain_text("No module named 'absent'")
    console.fill({definition: GRADER, "Longest answer, in tokens": "1"})
    tenant.sdk.aliases.delete("live")
    console.click("Evaluate")
    expect(console.problem("Candidate")).to_contain_text("does not exist")
    assert tenant.sdk.evaluations.list() == []

    console.fill({"Candidate": ""})
    console.click("Evaluate")
    console.shows("The grader's definition")
    assert console.page.evaluate("localStorage.length") == 0
    console.page.go_back()
    expect(console.field(definition)).to_have_value(GRADER)
    expect(console.field("Held-out data")).to_have_value(file.id)


@pytest.mark.long
def test_rows_that_were_stored_without_their_fields_get_them_from_the_file(console, server, tenant, outside):
    outside.answer = lambda _: "an answer"
    rows = [row | {"city": f"city {row['at'] + 1}."} for row in tasks.rows(30)]
    models = [{"model": "theirs", "endpoint": "outside"}]
    evaluation = tenant.sdk.evaluations.create(models=models, data=rows, grader={"type": "length", "max_words": 1})
    tenant.sdk.evaluations.wait(evaluation, timeout=120)
    with closing(sqlite3.connect(server.folder / "tunery.db", timeout=30)) as database, database:
        database.execute("UPDATE evaluation_answers SET item = NULL WHERE evaluation_id = ?", [evaluation.id])
    console.sign_in(tenant.key)
    console.open(f"evaluations/{evaluation.id}", "Evaluation")
    console.click("Show more")
    for line in (1, 30):
        expect(console.page.locator("section", has_text=f"Line {line}").first).to_contain_text(f"city {line}.")
    tenant.sdk.files.delete(evaluation.file)
    console.page.reload()
    console.shows("since deleted", "could not be read from its file", "row 0")


@pytest.mark.long
def test_an_evaluation_is_stopped_and_then_deleted(console, tenant, outside):
    outside.answer = lambda _: "an answer"
    slow = tasks.python("import time\ndef grade(sample, item):\n    time.sleep(0.2)\n    return 1")
    models = [{"model": "theirs", "endpoint": "outside"}]
    evaluation = tenant.sdk.evaluations.create(models=models, data=tasks.rows(2000), grader=slow)
    console.sign_in(tenant.key)
    console.open(f"evaluations/{evaluation.id}", "Evaluation")
    console.shows("Line 1")
    console.click("Stop")
    console.shows("This evaluation was stopped after", "its results are for those alone", "Median latency", "Line 1")
    assert "billed" in console.questions[0] and tenant.sdk.evaluations.get(evaluation).error.code == "stopped"
    expect(console.page.locator(".heading .badge")).to_have_text("stopped")
    expect(console.page.get_by_role("link", name="Show the rows with errors")).to_have_count(0)
    console.click("Delete")
    console.shows("No evaluations yet")
