import json
import math
import sqlite3
from contextlib import closing

import pytest

from tests.support import tasks
from tunery import APIError
from tunery.accounts.callers import Caller, JobStep
from tunery.core import destinations
from tunery.core.errors import ApiError
from tunery.core.settings import Settings
from tunery.grading.judges.calls import CachedVerdict
from tunery.schemas.calls import CallReply

PROMPT = [{"role": "developer", "content": "Rate it."}, {"role": "user", "content": "{{ sample.output_text }}"}]
JUDGE = {"type": "score_model", "name": "judge", "model": "frontier", "endpoint": "outside", "input": PROMPT}


def in_turn(*replies):
    """Return a handler for the mock service that gives these replies, one for each request."""
    waiting = list(replies)
    return lambda _: waiting.pop(0)


def test_a_verdict_is_cached_counted_and_paid_with_a_key_that_is_stored_encrypted(server, tenant, outside):
    outside.answer = lambda _: '```json\n{"reason": "Fine.", "result": 0.75}\n```'
    first = tenant.openai.fine_tuning.alpha.graders.run(grader=JUDGE, model_sample="an answer")
    again = tenant.sdk.graders.run(JUDGE, "an answer")
    assert (first.reward, first.metadata.token_usage, again.reward, again.metadata.token_usage) == (0.75, 13, 0.75, 0)
    (request,) = outside.requests
    assert (request["path"], request["key"]) == ("/v1/chat/completions", "Bearer sk-secret")
    assert request["messages"][1]["content"].startswith("an answer\n")
    assert [(each.input_tokens, each.output_tokens) for each in tenant.sdk.endpoints.list()] == [(10, 3)]
    with closing(sqlite3.connect(server.folder / "tunery.db")) as db:
        assert "sk-secret" not in "".join(db.iterdump()) + tenant.http.get("/v1/endpoints").text
    with pytest.raises(APIError, match="No endpoint"):
        server.tenant().sdk.graders.run(JUDGE, "an answer")


def test_a_verdict_that_may_be_refunded_answers_only_steps_that_would_be_lost_with_it():
    steps = [JobStep("a", 3), JobStep("a", 4), JobStep("a", 2), JobStep("b", 3), None]
    callers = [Caller("tenant", "key", job_step=step) for step in steps]
    ahead, paid = (CachedVerdict(CallReply(), math.inf, billed_to) for billed_to in (JobStep("a", 3), None))
    assert [ahead.may_answer(caller) for caller in callers] == [True, True, False, False, False]
    assert all(paid.may_answer(caller) for caller in callers)


@pytest.mark.services
def test_broken_json_is_retried_and_then_an_error_and_a_score_is_clamped(tenant, outside):
    outside.answer = in_turn((429, {}, ("Retry-After", "0")), '{"result": ', '{"result": 70}')
    assert tenant.sdk.graders.run({**JUDGE, "range": [1, 5]}, "a").reward == 5
    outside.answer = lambda _: 'It says {"result": 1}, which is wrong.'
    run = tenant.sdk.graders.run(JUDGE, "b")
    assert (run.reward, run.metadata.errors.model_grader_parse_error, len(outside.requests)) == (0, True, 6)


def test_a_refused_key_is_not_retried_or_echoed_and_a_redirect_is_not_followed(tenant, outside):
    outside.answer = in_turn((401, "sk-secret is wrong"), (307, {}, ("Location", f"{outside.root}/elsewhere")))
    assert "[key] is wrong" in tenant.sdk.graders.run(JUDGE, "a").metadata.errors.model_grader_server_error_details
    assert "307" in tenant.sdk.graders.run(JUDGE, "a").metadata.error
    assert len(outside.requests) == 2


def test_a_label_judge_scores_one_only_for_a_passing_label(tenant, outside):
    grader = {**JUDGE, "type": "label_model", "labels": ["polite", "rude"], "passing_labels": ["polite"]}
    outside.answer = in_turn('{"result": "Polite"}', "rude")
    assert [tenant.sdk.graders.run(grader, answer).reward for answer in "ab"] == [1, 0]


def test_a_model_served_here_judges_and_is_billed(tenant):
    grader = {"type": "label_model", "model": "test/long", "input": PROMPT, "labels": ["a"], "passing_labels": ["a"]}
    run = tenant.sdk.graders.run({**grader, "sampling_params": {"max_completions_tokens": 2000}}, "an answer")
    assert (run.reward, run.metadata.error) == (1, None)
    assert run.metadata.token_usage == tenant.used("input_tokens") + tenant.used("output_tokens") > 0


def test_an_http_grader_reads_its_services_score_and_needs_an_allowed_destination(tenant, outside):
    outside.answer = in_turn((200, {"score": 0.5}), (200, {"score": None}), *[(200, {"score": "high"})] * 3)
    grader = {"type": "http", "url": f"{outside.url}/score"}
    runs = [tenant.sdk.graders.run(grader, "an answer", {"a": 1}) for _ in range(3)]
    assert [(run.reward, run.metadata.errors.other_error) for run in runs] == [(0.5, False), (None, False), (0, True)]
    assert (outside.requests[0]["sample"]["output_text"], outside.requests[0]["item"]) == ("an answer", {"a": 1})
    for refused in (
        lambda url: tenant.sdk.graders.validate({**grader, "url": url}),
        lambda url: tenant.sdk.endpoints.set("a", url),
    ):
        with pytest.raises(APIError, match="not a destination that the operator allows"):
            refused(f"{outside.root}/other")


@pytest.mark.parametrize(
    "url",
    [
        "https://judge.test/v10",
        "http://judge.test/v1",
        "https://judge.test:444/v1",
        "https://judge.test.other.test/v1",
        "https://judge.test@other.test/v1",
        "https://judge.test/v1/../admin",
        "https://judge.test/v1/%2e%2e/admin",
        "https://judge.test/v1/..%2fadmin",
        "https://[",
    ],
)
def test_only_what_is_under_an_allowed_prefix_is_allowed(url):
    settings = Settings(allowed_destinations="https://a.test, https://judge.test/v1/")
    assert destinations.allowed(settings, "https://JUDGE.test:443/v1/chat?x=1").path == "/v1/chat"
    with pytest.raises(ApiError):
        destinations.allowed(settings, url)


def test_a_job_learns_from_a_judge_that_ranks_shuffled_groups(tenant, outside):
    def letters(text):
        return sum(c.isascii() and c.isalpha() for c in text) / 8

    outside.answer = lambda body: json.dumps({"result": [letters(text) for text in answers_shown(body)]})

    def answers_shown(body):
        return json.JSONDecoder().raw_decode(body["messages"][1]["content"])[0]["answers"]

    grader = {
        "type": "rank_model",
        "model": "frontier",
        "endpoint": "outside",
        "rubric": "More letters, row {{item.at}}.",
    }
    job = tenant.sdk.jobs.wait(tasks.start(tenant, grader=grader, max_steps=2), timeout=120)
    rollouts = tenant.sdk.jobs.rollouts(job)[::-1]
    assert [each.score for each in rollouts] == [letters(each.answer) for each in rollouts] and len(rollouts) == 32
    sampled = [[each.answer for each in rollouts[at : at + 8]] for at in range(0, 32, 8)]
    assert len(outside.requests) == 4 and not any(answers_shown(request) in sampled for request in outside.requests)
    assert [(data["judge_tokens"], data["updated"]) for data in tenant.metrics(job)] == [(26, True)] * 2
