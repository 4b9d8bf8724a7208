"""Marks, and the rescorings and audits that try an edited grader."""

import json

import pytest
from playwright.sync_api import expect

from tests.support import tasks
from tests.support.browser import MARKUP

pytestmark = [pytest.mark.services, pytest.mark.long]
FLAT = "def grade(sample, item): return 0"


def test_a_finding_leads_to_its_mark_and_a_mark_to_its_rollout(console, tenant, paused):
    job = paused()
    aside = console.page.locator("aside")
    first, second = tenant.sdk.jobs.rollouts(job, sort="highest", limit=2)
    tenant.sdk.jobs.mark(job, first.id, "good")
    console.shows("1 mark for audits")
    console.fill({"Grader": FLAT})
    console.click("Audit")
    aside.get_by_role("link", name="Open its mark").click()
    console.shows("The mark that the audit found", "marked good")
    console.page.go_back()
    expect(aside).to_contain_text("1 marked example")
    tenant.sdk.jobs.mark(job, second.id, "bad")
    expect(aside).not_to_contain_text("marked example")

    console.page.get_by_role("link", name="2 marks for audits").click()
    console.shows("marked good", "marked bad")
    console.fits()
    console.click("Remove")
    expect(console.page.locator(".card")).to_have_count(1)
    assert [mark.id for mark in tenant.sdk.jobs.marks(job)] == [first.id]
    console.page.get_by_role("link", name="Open its rollout, at step 1").click()
    expect(console.page.locator(".group")).to_have_count(1)
    expect(console.page.get_by_role("button", name="Good", pressed=True)).to_have_count(1)
    console.open(f"jobs/{job.id}/marks?mark={second.id}", job.id)
    console.shows("That mark has been removed")


def test_a_finding_leads_to_its_mark_from_the_new_job_and_saved_grader_pages(console, tenant, paused):
    tenant.sdk.graders.save("flat", tasks.python(FLAT))
    job = paused("saved:flat")
    tenant.sdk.jobs.mark(job, tenant.sdk.jobs.rollouts(job, limit=1)[0].id, "good")
    for path, title, choices, button in [
        (f"jobs/new?from={job.id}", "New job", {}, "Audit the grader"),
        ("graders/flat", "flat", {"Data": job.training_file}, "Audit"),
    ]:
        console.open(path, title)
        console.fill(choices)
        console.click(button)
        console.page.get_by_role("link", name="Open its mark").click()
        console.shows("The mark that the audit found", "marked good")


def test_a_rescorings_summary_and_its_error_go_with_their_cause(console, tenant, paused):
    job = paused(task_names="ab")
    aside = console.page.locator("aside")
    console.fill({"Grader": FLAT})
    changes = [
        lambda: console.fill({"Grader": f"{FLAT}.5"}),
        lambda: console.fill({"Task": "b"}),
        lambda: console.field("Step").fill("1") or console.field("Step").press("Enter"),
        lambda: tenant.sdk.jobs.cancel(job),
    ]
    for change in changes:
        console.click("Rescore")
        expect(aside).to_contain_text("Scores changed")
        change()
        expect(aside).not_to_contain_text("Scores changed")
        expect(console.page.locator(".rose, .fell")).to_have_count(0)
    console.field("Step").fill("7")
    console.field("Step").press("Enter")
    console.click("Rescore")
    expect(aside).to_contain_text("no stored rollouts of step 7")
    console.click("Earlier step")
    expect(console.page.locator(".problem")).to_have_count(0)


def test_a_rescoring_shows_the_revised_judges_reasons(console, outside, paused):
    outside.answer = lambda _: json.dumps({"reason": "The first reason", "result": 0.5})
    asking = [{"role": "user", "content": "{{ sample.output_text }}"}]
    judge = {"type": "score_model", "model": "frontier", "endpoint": "outside", "input": asking}
    paused(judge)
    outside.answer = lambda _: json.dumps({"reason": MARKUP, "result": 1})
    console.fill({"Grader": json.dumps(judge | {"model": "stricter"})})
    console.click("Rescore")
    card = console.page.locator(".card").first
    expect(card.locator(".reasoning")).to_have_text(["The first reason", MARKUP], use_inner_text=True)
    console.page.get_by_text("The largest changes").click()
    change = console.page.locator(".finding").first
    expect(change).to_contain_text(MARKUP)
    change.get_by_role("button").click()
    console.shows("This is one group", "Scores changed")
    console.fits()


def test_a_key_that_can_only_read_is_offered_no_change(console, tenant):
    job = tenant.sdk.jobs.wait(tasks.start(tenant, max_steps=2, review_every=1), timeout=120)
    tenant.sdk.jobs.mark(job, tenant.sdk.jobs.rollouts(job, limit=1)[0].id, "bad")
    console.sign_in(tenant.sdk.keys.create("reader", scope="read").api_key)
    console.open(f"jobs/{job.id}/review", job.id)
    expect(console.field("Grader")).not_to_be_editable()
    expect(console.page.locator("aside button")).to_have_count(0)
    console.open(f"jobs/{job.id}/marks", job.id)
    console.shows("marked bad")
    expect(console.page.locator("main button")).to_have_count(0)
