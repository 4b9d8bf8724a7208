"""The command line's account of graders that fail in an evaluation, with a real workload and engine."""

import json

import pytest

from tests.support import tasks

pytestmark = pytest.mark.services
CREATE = ["evaluations", "create", "--model", tasks.MODEL, "--data", "rows.jsonl", "--max-completion-tokens", "1"]


def test_a_broken_guard_rail_stops_the_evaluation_before_all_its_answers_are_paid_for(tunery, tenant, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tasks.rows(100)))
    (tmp_path / "broken.py").write_text("def grade(sample, item):\n    return item['city']")
    shown = tunery(*CREATE, "--grader", "grader.py", "--guard-rail", "tone=broken.py", code=5).stderr
    assert "In the guard rail tone" in shown and "KeyError: 'city'" in shown
    (evaluation,) = tenant.sdk.evaluations.list()
    assert (evaluation.error.code, evaluation.rows_done, evaluation.results) == ("grader_failed", 32, [])


def test_a_grader_that_fails_on_some_rows_gets_a_warning(tunery, tmp_path):
    (tmp_path / "grader.py").write_text("def grade(sample, item):\n    return 1 / item['at']")
    shown = tunery(*CREATE, "--grader", "grader.py").stdout
    assert "succeeded, with warnings" in shown and "A grader failed on 1 of the 2 answers" in shown
