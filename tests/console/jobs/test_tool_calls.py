"""Rows with tools, answers with calls and the grader for them, in real Chromium."""

import json

import pytest
from playwright.sync_api import expect

from tests.support import desk, tiny
from tests.support.browser import MARKUP

pytestmark = [pytest.mark.services, pytest.mark.long]

ROW = {
    "messages": [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"n": MARKUP}}]},
        {"role": "tool", "content": [{"total": 3}]},
    ],
    "tools": [{"name": "add"}],
    "reference": [desk.add(2)],
}


def test_a_rows_calls_and_each_answers_are_shown_and_the_grader_is_on_offer(console, server, tenant, tiny_entry):
    changes = {"id": "test/caller", "chat_template": tiny.TOOL_TEMPLATE, "context_length": 1024}
    server.add_untried(tiny_entry.model_copy(update=changes))
    settings = {"max_steps": 1, "batch_size": 1, "group_size": 2, "max_completion_tokens": 4}
    job = tenant.sdk.jobs.create(model="test/caller", data=[ROW], grader={"type": "tool_calls"}, **settings)
    # The random model calls no tool, so its rollouts are given calls.
    rollouts = [
        rollout.model_dump() | {"answer": "", "tool_calls": [{"function": desk.add(n)}]}
        for n, rollout in enumerate(tenant.sdk.jobs.rollouts(tenant.sdk.jobs.wait(job)))
    ]
    console.page.route("**/rollouts?*", lambda route: route.fulfill(json={"data": rollouts}))
    console.sign_in(tenant.key)
    console.open(f"jobs/{job.id}/review", job.id)
    console.shows('add({"n":0})', 'add({"n":1})', json.dumps(MARKUP), '[{"total":3}]', "Tools")
    expect(console.page.get_by_text("(empty)")).to_have_count(0)
    console.fits()
    console.open("jobs/new", "New job")
    console.fill({"Grader": "tool_calls"})
    assert json.loads(console.field("Grader's definition").input_value())["type"] == "tool_calls"
