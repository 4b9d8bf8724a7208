"""The review screen, in real Chromium."""

import json

import pytest
from playwright.sync_api import expect

from tests.support import tasks
from tests.support.browser import MARKUP

pytestmark = pytest.mark.services


def test_parts_reasons_and_alarms_are_shown_and_a_saved_grader_gets_its_next_version(console, tenant, outside):
    outside.answer = lambda _: json.dumps({"reason": MARKUP, "result": 0.5})
    asking = [{"role": "user", "content": "{{ sample.output_text }}"}]
    judge = {"type": "score_model", "model": "frontier", "endpoint": "outside", "input": asking}
    flat = tasks.python("def grade(sample, item): return 1")
    tenant.sdk.graders.save("tone", {"type": "multi", "graders": {MARKUP: judge, "flat": flat}})
    job = tasks.start(tenant, grader="saved:tone", validation=[{"prompt": "a"}], evaluation_grader=flat, max_steps=5)
    console.sign_in(tenant.key)
    console.open(f"jobs/{job.id}", job.id)
    console.shows("succeeded", "Alarm at step 5: no variance", "Evaluation score", f"{MARKUP} 0.50")
    expect(console.page.get_by_role("img", name="Scores by step; no variance at step 5")).to_be_visible()
    console.fits()
    console.open(f"jobs/{job.id}/review", job.id)
    console.shows("no signal")
    expect(console.page.locator(".card .reasoning").first).to_contain_text(MARKUP)
    console.page.locator("summary", has_text="Part: flat").click()
    console.fill({"Part: flat": tasks.LETTERS})
    console.click("Fork")
    console.shows("tone@2")
    assert tenant.sdk.graders.get("tone").grader["graders"]["flat"]["source"] == tasks.LETTERS


def test_an_old_version_is_not_saved_over_a_later_one_and_reward_functions_can_be_added(console, tenant):
    source = "def first(completions, **kwargs): return [1] * len(completions)\n"
    tenant.sdk.graders.save("trl", {"type": "python", "source": source, "functions": ["first"]})
    tenant.sdk.jobs.cancel(job := tasks.start(tenant, grader="saved:trl"))
    tenant.sdk.graders.save("trl", tasks.python(tasks.LETTERS))
    console.sign_in(tenant.key)
    console.open(f"jobs/{job.id}/review", job.id)
    console.shows("ended before its first step", "in place of its later version 2")
    both = {"functions": ["first", "second"], "weights": [1, -2]}
    console.fill({"Grader": source + source.replace("first", "second")})
    console.fill({"Grader: the functions that count, and their weights": json.dumps(both)})
    console.click("Fork")
    console.shows("trl (edited)")
    assert tenant.sdk.jobs.list()[0].method["reinforcement"]["grader"].items() >= both.items()
    assert tenant.sdk.graders.get("trl").version == 2
