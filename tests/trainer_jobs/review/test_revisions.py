"""Revising several tasks' graders at once, and refusing a request that is out of date."""

import io

import pytest

from tests.support import tasks
from tunery.api.routes.training import jobs as job_routes
from tunery.trainer_jobs.review import revisions

JOBS = "/v1/fine_tuning/jobs"


def words(count):
    return {"type": "length", "max_words": count}


def limits(job):
    return [task["grader"]["max_words"] for task in job["method"]["reinforcement"]["tasks"]]


@pytest.fixture
def client(stage, monkeypatch):
    wait_until = job_routes._wait_until

    async def reconcile_and_wait(*given):
        stage.reconcile()  # a stage's reconcilers do not run by themselves
        return await wait_until(*given)

    monkeypatch.setattr(job_routes, "_wait_until", reconcile_and_wait)
    return stage.tenant()


@pytest.fixture
def job(stage, client):
    """A job with the tasks a and b, paused at step 5."""
    file = client.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": io.BytesIO(b"{}")}).json()["id"]
    both = [{"name": name, "training_file": file, "grader": words(1)} for name in "ab"]
    reinforcement = {"tasks": both, "hyperparameters": {"max_steps": 10, "lora_rank": 2}}
    body = {"model": tasks.MODEL, "method": {"type": "reinforcement", "reinforcement": reinforcement}}
    job = stage.admit(client.post(JOBS, json=body).json()["id"])
    revisions.request_pause(stage.platform, stage.job(job).tenant_id, job)
    stage.checkpoint(job, 5)
    stage.pause(job)
    return job


def test_two_tasks_graders_become_one_version_and_a_stale_resume_is_refused(stage, client, job):
    body = {"graders": {"a": words(2), "b": words(3)}, "expected_grader_version": 1}
    for _ in range(2):  # the second request is what a client sends after a lost reply
        resumed = client.post(f"{JOBS}/{job}/resume", json=body).json()
        assert (limits(resumed), resumed["grader_version"]) == ([2, 3], 2)
    versions = client.get(f"{JOBS}/{job}/graders").json()["data"]
    assert [(version["first_step"], version["last_step"]) for version in versions] == [(1, 5), (6, None)]
    for stale in ({"graders": {"a": words(4)}}, {}):
        refused = client.post(f"{JOBS}/{job}/resume", json=stale | {"expected_grader_version": 1})
        assert (refused.status_code, refused.json()["error"]["code"]) == (409, "grader_changed")
    assert limits(client.get(f"{JOBS}/{job}").json()) == [2, 3]
    forked = client.post(f"{JOBS}/{job}/fork", json={"graders": {"a": words(5), "b": words(6)}}).json()
    assert (limits(forked), limits(client.get(f"{JOBS}/{job}").json())) == ([5, 6], [2, 3])


@pytest.mark.services
def test_one_faulty_grader_refuses_them_all_and_is_named(client, job):
    faults = [
        ({"graders": {"a": words(2), "b": tasks.python("def grade(:")}}, "graders.b"),
        ({"graders": {"a": words(2), "b": {"type": "saved", "name": "missing"}}}, "graders.b"),
        ({"graders": {"a": words(2), "c": words(2)}}, "graders.c"),
        ({"graders": {"a": words(2)}, "grader": words(2)}, "graders"),
    ]
    for verb in ("resume", "fork"):
        for body, param in faults:
            assert client.post(f"{JOBS}/{job}/{verb}", json=body).json()["error"]["param"] == param
    (only,) = client.get(JOBS).json()["data"]
    assert (limits(only), only["paused_for"]) == ([1, 1], "request")


@pytest.mark.services
def test_a_deleted_starting_model_is_not_offered_for_a_fork(stage, client, job):
    fork = client.post(f"{JOBS}/{job}/fork").json()
    assert fork["starting_model"] == fork["model"]
    for job_id in (job, fork["id"]):
        client.post(f"{JOBS}/{job_id}/cancel")
    stage.reconcile()
    client.delete(f"/v1/models/{fork['model']}").raise_for_status()
    assert client.get(f"{JOBS}/{fork['id']}").json()["starting_model"] is None
    assert "nothing to fork from" in client.post(f"{JOBS}/{fork['id']}/fork", json={"step": 0}).text


@pytest.mark.services
def test_a_paused_job_names_the_limit_that_stops_it_now(client, job):
    for path, change, limit in [
        ("/v1/billing", {"monthly_cap_micros": 0}, "monthly_cap"),
        ("/v1/billing", {"monthly_cap_micros": None}, None),
        (f"{JOBS}/{job}", {"budget_micros": 0}, "budget"),
    ]:
        client.patch(path, json=change).raise_for_status()
        assert client.get(f"{JOBS}/{job}").json()["blocked_by"] == limit


def test_a_save_that_expects_another_version_is_refused_unless_it_is_a_repeat(client):
    def save(count, expected):
        reply = client.put(f"/v1/graders/short?expected_version={expected}", json={"grader": words(count)}).json()
        return reply.get("version") or reply["error"]["code"]

    assert [save(1, 0), save(2, 1), save(2, 1)] == [1, 2, 2]
    assert [save(3, 1), save(3, 0), save(3, 2)] == ["grader_changed", "grader_changed", 3]
    client.delete("/v1/graders/short").raise_for_status()
    assert save(4, 3) == "grader_changed"
