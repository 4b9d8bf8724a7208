"""From an alarm to its rollouts, and resuming only the pause that was seen, on the command line."""

import json

import pytest

from tests.support.alarm_cases import CASES, pair
from tests.support.played import PlayedJob
from tunery.schemas.graders import Length

pytestmark = pytest.mark.services


def test_the_rollouts_of_an_alarm_are_listed(user):
    job = PlayedJob(user.stage, user.http, task="sums")
    CASES["errors in training"].play(job)
    for options in ("--alarm grader_errors", "--task sums --only errors --first-step 3 --last-step 7"):
        listed = json.loads(user.run(f"jobs rollouts {job.id} {options} --json"))
        assert [rollout["answer"] for rollout in listed] == ["7b", "4b"]
    user.refused(f"jobs rollouts {job.id} --alarm collapse", "has not raised the alarm collapse")


def test_a_later_pause_is_not_resumed_unseen_and_a_ranking_names_its_graders(user):
    job = PlayedJob(user.stage, user.http)
    job.report(1, [pair(1)])
    job.pause_at(1)
    job.resume(Length(type="length", max_words=4))
    job.report(2, [pair(2)])
    job.pause_at(2)
    ranking = user.run(f"jobs rollouts {job.id} --sort highest")
    assert "grader version 1" in ranking and "grader version 2" in ranking
    assert "2a" not in user.run(f"jobs rollouts {job.id} --sort highest --grader-version 1").split()
    user.refused(f"jobs resume {job.id} --expected-step 1", "paused again at step 2")
    with user.reconciling():
        user.run(f"jobs resume {job.id} --expected-step 2 --no-wait")
    assert user.stage.job(job.id).paused_for is None
