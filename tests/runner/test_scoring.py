import random

import pytest

from tunery.graders.types import Reply
from tunery.runner.scoring import GraderFailedError, GraderHealth, ScoreStats

GOOD, NONE, BAD = Reply(1.0), Reply(), Reply(error="Traceback: boom")


@pytest.mark.parametrize(
    ("error_score", "replies", "mean", "unscored", "errors"),
    [
        (0.0, [GOOD, GOOD, NONE, GOOD], 1, 1, 0),
        (0.0, [GOOD, BAD], 0.5, 0, 1),
        (-3.0, [GOOD, BAD], -1, 0, 1),
        ("skip", [GOOD, BAD], 1, 1, 1),
        (0.0, [NONE], None, 1, 0),
    ],
)
def test_score_stats_count_errors_and_unscored_answers(error_score, replies, mean, unscored, errors):
    stats = ScoreStats(error_score)
    for reply in replies:
        stats.add(reply, "line 1")
    assert (stats.mean, stats.unscored, stats.errors) == (mean, unscored, errors)


def test_a_grader_that_starts_failing_late_is_caught():
    health = GraderHealth()
    for replies in [[GOOD] * 8] * 50 + [[BAD] * 8] * 28:
        health.observe(replies, "line 1")
    with pytest.raises(GraderFailedError, match=r"232 of the last 256(.|\n)*line 9:\nTraceback: boom"):
        health.observe([BAD] * 8, "line 9")


@pytest.mark.parametrize("group_size", [8, 64])
def test_a_minority_of_broken_rows_does_not_end_a_long_job(group_size):
    health = GraderHealth()
    for reply in [BAD, GOOD, *random.Random(0).choices([GOOD, BAD], [7, 3], k=3000)]:
        health.observe([reply] * group_size, "line 1")
    assert health.check() is None
