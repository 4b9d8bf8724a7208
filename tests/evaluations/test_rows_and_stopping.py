"""Sorting and filtering an evaluation's rows, and stopping it, with the test playing its workload."""

import pytest
from sqlalchemy import null, update

from tests.support import tasks
from tunery.evaluations.tables import AnswersRow

pytestmark = pytest.mark.long_on("postgres")


def scored(score, **fields):
    return {"score": score, "finish_reason": "stop", **fields}


ROWS = [
    [scored(0.3), scored(0.1 + 0.2), scored(1)],
    [scored(1), scored(0, error="KeyError\0"), scored(1)],
    [scored(0.001), scored(0.002, finish_reason="length"), scored(0)],
    [{"error": "The endpoint is down."}, scored(0.9), scored(1)],
    [scored(0), scored(0.5), scored(0)],
    [scored(0), scored(0.5), scored(0, finish_reason="length")],
]


def start(stage, client, labels="abc"):
    file = client.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": b"{}"}).json()["id"]
    models = [{"model": tasks.MODEL, "label": label} for label in labels]
    body = {"models": models, "file": file, "grader": {"type": "length", "max_words": 1}}
    return client.post("/v1/evaluations", json=body).raise_for_status().json()


def answer(stage, evaluation, rows, total):
    stage.reconcile()
    workload = stage.workload(evaluation["id"])
    for number, outcomes in enumerate(rows, start=1):
        report = {"number": number, "total": total, "line": number, "prompt": "p", "outcomes": outcomes}
        workload.post("answers", json=report).raise_for_status()
    return workload


def lines(client, path, query):
    """Return the lines of a view's rows, which are fetched two at a time."""
    found = []
    after = ""
    while True:
        page = client.get(f"{path}?limit=2&{query}{after}").raise_for_status().json()
        found += [row["line"] for row in page["data"]]
        after = f"&after={page['last_id']}"
        if not page["has_more"]:
            assert page["total"] == len(found)
            return found


def test_rows_are_sorted_and_filtered_across_pages(stage):
    client = stage.tenant()
    evaluation = start(stage, client)
    answer(stage, evaluation, ROWS, len(ROWS))
    path = f"/v1/evaluations/{evaluation['id']}/answers"
    with stage.platform.db.write() as session:  # as an earlier release stored them
        session.exec(update(AnswersRow).where(AnswersRow.number <= 2).values(brief_outcomes=null()))
    views = {
        "order=desc": [6, 5, 4, 3, 2, 1],
        "sort=difference": [2, 1, 3, 5, 6, 4],
        "sort=difference&order=desc": [5, 6, 3, 1, 2, 4],
        "sort=gap&order=desc&only=different": [2, 5, 6, 3],
        "sort=score&model=a": [5, 6, 3, 1, 2, 4],
        "only=better": [3, 5, 6],
        "only=worse&model=c": [3],
        "only=same": [1],
        "only=errors": [2, 4],
        "only=errors&model=a": [4],
        "only=cut_off&order=desc": [6, 3],
    }
    assert {query: lines(client, path, query) for query in views} == views
    for query, param in [("model=d", "model"), ("only=worse&model=a", "model"), ("sort=gap&after=x", "after")]:
        assert client.get(f"{path}?{query}").json()["error"]["param"] == param
    alone = start(stage, client, "a")
    assert "needs two models" in client.get(f"/v1/evaluations/{alone['id']}/answers?sort=gap").text


def test_a_stopped_evaluation_keeps_its_rows_and_makes_way_for_the_next(stage):
    client = stage.tenant()
    running = start(stage, client)
    workload = answer(stage, running, ROWS[4:], 10)
    queued, following = start(stage, client), start(stage, client)
    for evaluation in (running, queued):
        asked = client.post(f"/v1/evaluations/{evaluation['id']}/stop").raise_for_status().json()
        assert (asked["stop_requested"], asked["error"]) == (True, None)
    stage.reconcile()
    stage.reconcile()

    stopped, never_started = (client.post(f"/v1/evaluations/{each['id']}/stop").json() for each in (running, queued))
    # Programs wait for "succeeded" or "failed", so it must end as one of those.
    assert (stopped["status"], stopped["error"]["code"], stopped["rows_done"]) == ("failed", "stopped", 2)
    assert [result["score"]["mean"] for result in stopped["results"]] == [0, 0.5, 0]
    assert (never_started["status"], never_started["stop_requested"], never_started["results"]) == ("failed", True, [])
    assert workload.post("result", json={}).status_code == 401
    assert client.delete(f"/v1/files/{running['file']}").status_code == 200

    answer(stage, following, ROWS[:1], 1).post("result", json={}).raise_for_status()
    stage.reconcile()
    assert "already succeeded" in client.post(f"/v1/evaluations/{following['id']}/stop").json()["error"]["message"]
