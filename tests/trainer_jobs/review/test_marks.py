"""Marks, with the test playing the runner."""

import json

import pytest

from tests.support import desk, tasks
from tunery.grading.saved import service as saved_graders
from tunery.schemas.audits import AuditRequest
from tunery.schemas.graders import Length
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.trainer_jobs.review import marks

SHORT = {"type": "length", "max_words": 1}


@pytest.fixture
def client(stage):
    return stage.tenant()


@pytest.fixture
def job(stage, client):
    job = stage.admit(stage.submit(client, lora_rank=2))
    stage.report(job, 1, [("yes", 1), ("no", 0)])
    return job


def mark(client, job, answer, label):
    path = f"/v1/fine_tuning/jobs/{job}"
    (rollout,) = [row for row in client.get(f"{path}/rollouts").json()["data"] if row["answer"] == answer]
    return client.put(f"{path}/marks/{rollout['id']}", json={"label": label})


def examples(stage, tenants_job, **fields):
    """Return the answers and labels that an audit would use, for the tenant that owns `tenants_job`."""
    with stage.platform.db.read() as session:
        request = AuditRequest(**{"grader": SHORT, "file": "f", **fields})
        audit_examples = marks.examples_for(session, stage.job(tenants_job).tenant_id, request)
        return [(example.answer, example.label) for example in audit_examples]


def test_a_mark_can_change_outlives_its_rollout_and_passes_to_a_fork(stage, client, job):
    mark(client, job, "yes", "bad")
    kept = mark(client, job, "yes", "good").json()
    stage.report(job, 1, [("run again", 1)])
    fork = client.post(f"/v1/fine_tuning/jobs/{job}/fork", json={"step": 0}).json()["id"]
    assert examples(stage, job, job=fork) == [("yes", "good")] and kept["item"] == tasks.rows(1)[0]
    assert examples(stage, job) == examples(stage, job, job=stage.submit(client)) == []
    client.delete(f"/v1/fine_tuning/jobs/{fork}/marks/{kept['id']}").raise_for_status()
    assert client.get(f"/v1/fine_tuning/jobs/{job}/marks").json()["data"] == []


def test_a_mark_says_where_its_rollout_is_for_as_long_as_that_is_stored(stage, client, job):
    marked = mark(client, job, "no", "bad").json()
    group = client.get(f"/v1/fine_tuning/jobs/{job}/rollouts").json()["data"][0]["group"]
    assert (marked["step"], marked["split"], marked["group"]) == (1, "training", group)
    stage.report(job, 1, [("run again", 1)])
    (kept,) = client.get(f"/v1/fine_tuning/jobs/{job}/marks").json()["data"]
    assert (kept["answer"], kept["step"], kept["group"]) == ("no", None, None)


@pytest.mark.services
def test_a_finding_names_the_marks_that_it_compares(client, job):
    good, bad = (mark(client, job, *pair).json()["id"] for pair in [("yes", "good"), ("no", "bad")])
    upload = {"file": json.dumps(tasks.rows(1)[0]).encode()}
    file = client.post("/v1/files", data={"purpose": "fine-tune"}, files=upload).json()["id"]
    audit = client.post("/v1/graders/audit", json={"grader": SHORT, "file": file, "job": job}).json()
    (finding,) = [finding for finding in audit["findings"] if finding["check"] == "marked_bad"]
    assert (finding["mark"], finding["right_mark"]) == ({"id": bad, "job_id": job}, {"id": good, "job_id": job})


def test_a_saved_grader_keeps_its_marks_through_versions_until_it_is_deleted(stage, client, job):
    tenant_id = stage.job(job).tenant_id
    saved = {"type": "saved", "name": "short"}
    first = saved_graders.save_grader(stage.platform, tenant_id, "short", Length(**SHORT))
    stage.change(JobRow, job, grader=first.grader)
    assert mark(client, job, "no", "bad").json()["grader"] == "short"
    saved_graders.save_grader(stage.platform, tenant_id, "short", Length(type="length", max_words=2))
    assert examples(stage, job, grader=saved) == examples(stage, job, grader=first.grader) == [("no", "bad")]
    client.delete("/v1/graders/short").raise_for_status()
    assert (examples(stage, job, grader=saved), examples(stage, job, job=job)) == ([], [("no", "bad")])


def test_an_episodes_mark_keeps_its_calls(stage, client, job):
    call = {"id": "c", "function": {"name": "add", "arguments": '{"n": 2}'}}
    sample = {"answer": "3", "score": 1, "token_ids": [1], "turns": [{"role": "assistant", "tool_calls": [call]}]}
    group = {"step": 2, "split": "training", "place": 0, "line": 1, "samples": [sample]}
    group["item"] = '{"messages": [{"role": "user", "content": "Go"}]}'
    stage.workload(job).post("rollouts", json={"groups": [group]}).raise_for_status()
    assert mark(client, job, "3", "good").json()["calls"] == [desk.add(2)]
    assert examples(stage, job, job=job, environment=desk.python()) == [("3", "good")]
    assert examples(stage, job, job=job) == []


def test_at_the_limit_a_mark_can_change_and_none_can_be_added(client, job, monkeypatch):
    monkeypatch.setattr(marks, "MAX_EXAMPLES", 1)
    statuses = [mark(client, job, *pair).status_code for pair in [("yes", "good"), ("no", "bad"), ("yes", "bad")]]
    assert statuses == [200, 429, 200]
