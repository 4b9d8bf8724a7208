"""What the runner reports of groups that are too large, or that a grader fails on."""

from types import SimpleNamespace

import pytest

from tunery.datasets.rows import Row
from tunery.graders.types import Answer, Reply
from tunery.runner.rollouts.grading import GradedGroup, OpenTask
from tunery.runner.scoring import ScoreStats
from tunery.runner.training import reports


def test_a_group_that_is_too_large_to_report_gets_a_warning_and_the_others_are_kept(monkeypatch):
    monkeypatch.setattr(reports, "MAX_GROUP_BYTES", 1000)
    task = SimpleNamespace(task=SimpleNamespace(name=""))
    groups = [
        GradedGroup(task, Row(line, "{}"), f"line {line}", [], [Answer("x" * size)], [Reply(1)], [1], staleness=[0])
        for line, size in [(1, 2000), (2, 1)]
    ]
    warning, batch = reports.rollout_reports(3, "training", groups)
    assert (warning.level, [group.line for group in batch.groups]) == ("warn", [2])
    assert "line 1 at step 3" in warning.message


@pytest.mark.parametrize(("answers", "row_size"), [(1, 600), (4, 1)], ids=["a smaller group", "a shorter row"])
def test_each_remedy_in_that_warning_keeps_the_group(monkeypatch, answers, row_size):
    def report(answers, row_size):
        task = SimpleNamespace(task=SimpleNamespace(name=""))
        row = Row(1, f'{{"a": "{"x" * row_size}"}}')
        group = GradedGroup(task, row, "line 1", [], [Answer("x")] * answers, [Reply(1)] * answers, [1] * answers)
        group.staleness = [0] * answers
        return next(iter(reports.rollout_reports(3, "training", [group])))

    monkeypatch.setattr(reports, "MAX_GROUP_BYTES", len(report(4, 600).groups[0].model_dump_json()))
    assert "lower group_size, or shorten the row" in report(4, 600).message
    assert len(report(answers, row_size).groups) == 1


def test_an_error_of_any_length_fits_its_event():
    stats = ScoreStats(0)
    stats.add(Reply(error="x" * 100_000), "line 1")
    (event,) = reports._grader_events(3, "training", stats)
    assert event.data == {"step": 3, "grader_errors": 1}


def validated(name, replies, evaluation):
    task = OpenTask(SimpleNamespace(name=name, weight=1), None, None, None, None)
    row = Row(1, '{"messages": [{"role": "user", "content": "a"}]}')
    return [GradedGroup(task, row, "line 1", [], [Answer("x")], [reply], evaluation=evaluation) for reply in replies]


@pytest.mark.parametrize(("errors", "reward"), [(8, {"full_valid_mean_reward": 0.2}), (9, {})])
def test_a_grader_that_fails_on_nearly_all_of_a_validation_gives_the_checkpoint_no_score(errors, reward):
    broken = Reply(error="boom")
    groups = validated("", [broken] * errors + [Reply(1)] * (10 - errors), broken)
    outcome = reports.validation_outcome(3, groups, 0)
    assert (outcome.metrics, outcome.data["valid_evaluation_errors"]) == (reward, 10)
    assert outcome.summary.endswith("evaluation score none")
    assert "The evaluation grader failed on 10 of 10 validation samples at step 3, so" in outcome.events[-1].message


def test_a_task_whose_grader_fails_does_not_drop_out_of_the_jobs_score():
    groups = validated("easy", [Reply(1)], Reply(1)) + validated("hard", [Reply(0)], Reply(error="boom"))
    data = reports.validation_outcome(3, groups, 0).data
    assert (data["full_valid_mean_reward"], data["full_valid_evaluation_score"]) == (0.5, None)
