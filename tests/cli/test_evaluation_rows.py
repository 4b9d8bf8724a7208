"""Reading an evaluation's rows and stopping it from the command line, with a real workload and engine."""

import json

import pytest

from tests.support import tasks
from tests.support.server import eventually
from tunery import EvaluationFailedError

pytestmark = pytest.mark.long


def test_rows_are_sorted_and_filtered_and_a_long_row_is_cut_short(tunery, tenant, outside):
    outside.answer = lambda _: "from outside"
    grader = tasks.python("def grade(s, item): return item['at'] / 1e4 * (s['output_text'] == 'from outside')")
    models = [tasks.MODEL, {"model": "theirs", "endpoint": "outside"}]
    rows = [*tasks.rows(3, note="short"), tasks.rows(4, note="x" * 30_000)[3]]
    evaluation = tenant.sdk.evaluations.create(models=models, data=rows, grader=grader, max_completion_tokens=1)
    tenant.sdk.evaluations.wait(evaluation, timeout=120)
    arguments = ["evaluations", "answers", evaluation.id, "--sort", "difference", "--descending", "--only", "better"]
    shown = json.loads(tunery(*arguments, "--model", "theirs", "--json").stdout)
    assert [(row["line"], row["item"]["note"]) for row in shown] == [(4, "x" * 1000 + "…"), (3, "short"), (2, "short")]
    assert "0.0003" in tunery(*arguments).stdout
    assert "No rows match" in tunery("evaluations", "answers", evaluation.id, "--only", "worse").stdout


def test_a_stopped_evaluation_is_billed_for_what_it_did(tunery, tenant):
    slow = tasks.python("import time\ndef grade(sample, item):\n    time.sleep(0.2)\n    return 1")
    options = {"models": [tasks.MODEL], "data": tasks.rows(500), "max_completion_tokens": 1}
    evaluation = tenant.sdk.evaluations.create(grader=slow, **options)
    eventually(lambda: tenant.sdk.evaluations.get(evaluation).rows_done, 120)
    assert "stopped" in tunery("evaluations", "stop", evaluation.id).stdout
    with pytest.raises(EvaluationFailedError, match="stopped on request") as raised:
        tenant.sdk.evaluations.wait(evaluation)
    stopped = raised.value.evaluation
    # Besides its rows, it pays for waking the model and for the batch of eight that was under way.
    assert stopped.results[0].output_tokens <= tenant.used("output_tokens", job_id=stopped.id) <= stopped.rows_done + 9
    assert 0 < stopped.rows_done == len(tenant.sdk.evaluations.answers(stopped)) < 500
