"""What the runner reports of groups that are too large or too slow."""

import threading
from concurrent.futures import Future
from types import SimpleNamespace

from tunery.datasets.rows import Row
from tunery.graders.types import Answer, Reply
from tunery.runner.rollouts.grading import GradedGroup, GroupSampler
from tunery.runner.scoring import ScoreStats
from tunery.runner.training import reports
from tunery.runner.training.stopwatch import Stopwatch


def test_a_group_that_is_too_large_to_report_gets_a_warning_and_the_others_are_kept(monkeypatch):
    monkeypatch.setattr(reports, "MAX_GROUP_BYTES", 1000)
    task = SimpleNamespace(task=SimpleNamespace(name=""))
    groups = [
        GradedGroup(task, Row(line, "{}"), f"line {line}", [], [Answer("x" * size)], [Reply(1)], [1])
        for line, size in [(1, 2000), (2, 1)]
    ]
    warning, batch = reports.rollout_reports(3, "training", groups)
    assert (warning.level, [group.line for group in batch.groups]) == ("warn", [2])
    assert "line 1 at step 3" in warning.message


def test_an_error_of_any_length_fits_its_event():
    stats = ScoreStats(0)
    stats.add(Reply(error="x" * 100_000), "line 1")
    (event,) = reports._grader_events(3, "training", stats)
    assert event.data == {"step": 3, "grader_errors": 1}


def test_waiting_for_a_slow_grader_counts_as_progress():
    grading = Future()
    giving_up = threading.Timer(30, grading.set_exception, [TimeoutError()])
    giving_up.start()
    sampler = GroupSampler(None, None, False, None, Stopwatch(0), lambda: grading.done() or grading.set_result([]))
    assert sampler._wait_for(grading) == []
    giving_up.cancel()
