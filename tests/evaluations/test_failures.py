"""What an evaluation reports when its models or its graders fail, with the test playing its workload."""

import pytest

from tests.support import tasks
from tunery.evaluations.tables import EvaluationRow

pytestmark = pytest.mark.long_on("postgres")

GRADED = {"score": 1, "finish_reason": "stop"}
UNGRADED = {"score": 0, "finish_reason": "stop", "error": "KeyError: 'city'"}
UNSCORED = {"finish_reason": "stop"}
UNANSWERED = {"error": "The endpoint is down."}


def evaluate(stage, client, rows, **settings):
    """Run an evaluation of the models a and b, in which each of `rows` holds their two outcomes."""
    file = client.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": b"{}"}).json()["id"]
    models = [{"model": tasks.MODEL, "label": label} for label in "ab"]
    body = {"models": models, "file": file, "grader": {"type": "length", "max_words": 1}, **settings}
    evaluation = client.post("/v1/evaluations", json=body).raise_for_status().json()["id"]
    stage.reconcile()
    workload = stage.workload(evaluation)
    for number, outcomes in enumerate(rows, start=1):
        report = {"number": number, "total": len(rows), "line": number, "prompt": "p", "outcomes": outcomes}
        workload.post("answers", json=report).raise_for_status()
    workload.post("result", json={}).raise_for_status()
    stage.reconcile()
    return client.get(f"/v1/evaluations/{evaluation}").json()


@pytest.mark.parametrize(
    ("rows", "code", "message"),
    [
        ([[UNGRADED, UNGRADED]] * 4 + [[UNGRADED, GRADED]], "grader_failed", "failed on 9 of the 10 answers"),
        ([[GRADED, UNANSWERED]], "invalid_input", "b answered none of the 1 row(s): The endpoint is down."),
    ],
)
def test_an_evaluation_that_measured_nothing_fails_and_keeps_its_answers(stage, rows, code, message):
    client = stage.tenant()
    evaluation = evaluate(stage, client, rows)
    assert (evaluation["status"], evaluation["error"]["code"], evaluation["results"]) == ("failed", code, [])
    assert message in evaluation["error"]["message"]
    assert len(client.get(f"/v1/evaluations/{evaluation['id']}/answers").json()["data"]) == len(rows)


def test_scores_that_rest_on_failures_come_with_warnings(stage):
    client = stage.tenant()
    evaluation = evaluate(stage, client, [[UNGRADED, UNSCORED], [UNANSWERED, UNSCORED], [GRADED, UNSCORED]])
    assert evaluation["status"] == "succeeded"
    unanswered, ungraded, unscored = evaluation["warnings"]
    assert unanswered.startswith("a gave no answer to 1 of 3 rows")
    assert ungraded.startswith("A grader failed on 1 of the 2 answers of a. Such an answer scores 0")
    assert unscored == "The grader gave no score to any answer of b."

    stored_earlier = [{k: v for k, v in result.items() if k != "unanswered"} for result in evaluation["results"]]
    stage.change(EvaluationRow, evaluation["id"], results=stored_earlier)
    assert client.get("/v1/evaluations").json()["data"][0]["warnings"] == ["a or a grader failed on 2 of 3 rows."]
