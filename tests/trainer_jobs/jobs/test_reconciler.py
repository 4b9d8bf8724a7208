"""The job reconciler, with faults staged at exact moments. `tests/end_to_end` kills real processes."""

import time

import pytest

from tests.support.staged import adapter_tensors
from tunery.accounts.callers import Caller
from tunery.core.compute.types import Observation
from tunery.core.tables import AttemptRow
from tunery.files.tables import FileRow
from tunery.schemas.aliases import AliasRequest
from tunery.serving.aliases import service as aliases
from tunery.trainer_jobs.jobs import service as jobs


@pytest.fixture
def client(stage):
    return stage.tenant()


@pytest.fixture
def job(stage, client):
    return stage.admit(stage.submit(client))


def billed(client):
    return sum(line["quantity"] for line in client.get("/v1/usage").json()["data"])


def listed(client, job, what):
    return client.get(f"/v1/fine_tuning/jobs/{job}/{what}", params={"limit": 100}).json()["data"]


def test_admission_is_not_billed(stage, client):
    job = stage.submit(client)
    stage.reconcile()
    stage.observe_seconds(job, 50)
    stage.workload(job).post("result", json={"error": {"code": "invalid_input", "message": "line 3"}})
    stage.reconcile()
    assert (stage.job(job).status, billed(client)) == ("failed", 0)


def test_steps_lost_to_a_crash_are_billed_only_when_run_again(stage, client, job):
    stage.observe_seconds(job, 40)
    stage.checkpoint(job, 4)
    stage.workload(job).post("checkpoints", json={"step": 4, "metrics": {}, "trained_tokens": 4}).raise_for_status()
    stage.observe_seconds(job, 70)
    stage.crash(job)
    assert billed(client) == 40
    assert stage.workload(job).get("spec").json()["checkpoint_step"] == 4
    assert stage.workload(job).get("inputs/checkpoint/optimizer.safetensors").content == b"x"
    stage.observe_seconds(job, 60)
    stage.finish(job)
    assert (stage.job(job).status, billed(client)) == ("succeeded", 100)


def test_a_repeated_report_replaces_its_event_in_place_and_a_replayed_step_gets_a_new_one(stage, client, job):
    def report(reward):
        event = {"key": "metrics-1", "type": "metrics", "message": "m", "data": {"step": 1, "reward": reward}}
        stage.workload(job).post("events", json=event).raise_for_status()
        return [(e["id"], e["data"]["reward"]) for e in listed(client, job, "events") if e["type"] == "metrics"]

    [(event_id, _)] = report(0.1)
    assert report(0.2) == [(event_id, 0.2)]
    stage.crash(job)
    [(new_id, reward)] = report(0.3)
    assert new_id != event_id and reward == 0.3


def test_a_superseded_attempt_can_do_nothing(stage, job):
    old = stage.workload(job)
    stage.crash(job)
    requests = [("GET", "spec"), ("GET", "inputs/training_file"), ("PUT", "outputs/1/adapter_config.json")]
    requests += [("POST", route) for route in ("heartbeat", "events", "checkpoints", "result")]
    assert {old.request(*request).status_code for request in requests} == {401}


def test_a_token_opens_only_its_own_attempt(stage, client, job):
    other = stage.admit(stage.submit(stage.tenant()))
    workload, theirs = stage.workload(job), f"http://test/internal/attempts/{stage.attempt(other).id}/spec"
    assert workload.get(theirs).status_code == 401
    assert workload.get("http://test/v1/files").status_code == 401
    assert workload.get("inputs/validation_file").status_code == 404
    assert client.get(f"/internal/attempts/{stage.attempt(job).id}/spec").status_code == 401


def test_a_committed_checkpoint_cannot_be_overwritten(stage, job):
    stage.checkpoint(job, 2)
    assert stage.workload(job).put("outputs/2/adapter_config.json", content="{}").status_code == 409
    assert stage.workload(job).put("outputs/3/adapter_model.bin", content="pickle").status_code == 409


def test_an_adapter_that_does_not_fit_the_model_is_not_registered(stage, client, job):
    reply = stage.checkpoint(job, 2, tensors=adapter_tensors("base_model.model.model.extra.layers.0.mlp.up_proj"))
    assert reply.status_code == 400
    assert client.get("/v1/adapters").json()["data"] == []


def test_a_job_that_keeps_crashing_fails_with_the_cause_but_progress_earns_new_tries(stage, job):
    for _ in range(3):
        stage.crash(job)
    stage.checkpoint(job, 1)
    for _ in range(3):
        stage.crash(job)
    assert stage.job(job).status == "running"
    stage.crash(job)
    assert "killed by signal 9" in stage.job(job).error["message"]
    assert not stage.workloads_but_pools()


def test_a_restart_of_the_server_costs_no_retry(stage, job):
    for _ in range(6):
        stage.compute.states.clear()
        stage.reconcile()
    assert (stage.job(job).status, stage.job(job).failures) == ("running", 0)


def test_a_reconciler_that_died_after_starting_a_workload_adopts_it(stage, job):
    workload, starts = stage.workload(job), len(stage.compute.starts)
    stage.change(AttemptRow, stage.attempt(job).id, launched_at=None)
    stage.reconcile()
    assert (len(stage.compute.starts), workload.get("spec").status_code) == (starts, 200)


def test_a_crash_after_the_last_checkpoint_is_a_success(stage, job):
    stage.checkpoint(job, 10)
    stage.crash(job)
    assert stage.job(job).status == "succeeded"


def test_a_workload_cannot_claim_success_without_its_last_checkpoint(stage, job):
    stage.workload(job).post("result", json={})
    stage.reconcile()
    assert (stage.job(job).status, stage.job(job).failures) == ("running", 1)


def test_a_job_that_runs_too_long_fails(stage, job):
    stage.change(AttemptRow, stage.attempt(job).id, pending_at=1, heartbeat_at=time.time())
    stage.reconcile()
    assert stage.job(job).status == "running", "its replica has only just stopped waiting for a machine"
    stage.change(AttemptRow, stage.replica(job).id, pending_at=1)
    stage.reconcile()
    assert stage.job(job).error["code"] == "timeout"


def test_billing_stops_at_the_cancel_even_before_the_reconciler_acts(stage, client, job):
    stage.observe_seconds(job, 7)
    jobs.request_cancel(stage.platform, stage.job(job).tenant_id, job)
    for _ in range(3):
        assert stage.workload(job).post("heartbeat", json={"progress": 1}).json()["commands"] == ["cancel"]
    stage.reconcile()
    assert (stage.job(job).status, billed(client), stage.workloads_but_pools()) == ("cancelled", 7, set())


def test_a_runner_that_obeys_a_cancel_before_the_reconciler_has_read_it_did_not_crash(stage, job, monkeypatch):
    runner = stage.attempt(job).id
    observe = stage.compute.observe

    def cancel_and_exit(name):
        if name == runner:
            jobs.request_cancel(stage.platform, stage.job(job).tenant_id, job)
            stage.compute.states[name] = Observation("exited", "it was killed by signal 9")
        return observe(name)

    monkeypatch.setattr(stage.compute, "observe", cancel_and_exit)
    stage.reconcile()
    with stage.platform.db.read() as session:
        assert (stage.job(job).status, session.get(AttemptRow, runner).end_reason) == ("cancelled", "stopped")


def test_the_best_and_the_last_checkpoints_are_kept_and_other_files_go(stage, client, job):
    for step, score in enumerate([0.1, 0.9, 0.5, 0.4, None, 0.2, 0.3], start=1):
        stage.checkpoint(job, step, score)
    stage.workload(job).put("outputs/8/adapter_config.json", content="never committed")
    stage.finish(job)
    assert [checkpoint["step_number"] for checkpoint in listed(client, job, "checkpoints")] == [10, 4, 3, 2]
    files = [key.split("/")[-2:] for key in stage.platform.blobs.keys(stage.job(job).blob_prefix)]
    assert {step for step, _ in files} == {"2", "3", "4", "10"}
    assert {name for _, name in files} == {"adapter_config.json", "adapter_model.safetensors"}


def test_a_checkpoint_that_another_job_starts_from_is_kept(stage, client, job):
    stage.checkpoint(job, 1)
    name = listed(client, job, "checkpoints")[0]["fine_tuned_model_checkpoint"]
    follower = stage.submit(client, model=name)
    stage.finish(job)
    refusal = client.delete(f"/v1/models/{name}")
    assert (refusal.status_code, refusal.headers["x-should-retry"]) == (409, "false")
    assert follower in refusal.json()["error"]["message"]
    assert stage.workload(stage.admit(follower)).get("inputs/start/adapter_config.json").json()["r"] == 2


def test_a_checkpoint_that_an_alias_points_at_is_kept(stage, client, job):
    stage.checkpoint(job, 1)
    name = listed(client, job, "checkpoints")[0]["fine_tuned_model_checkpoint"]
    aliases.set_alias(stage.platform, Caller(stage.job(job).tenant_id, ""), "live", AliasRequest(model=name))
    stage.finish(job)
    assert [checkpoint["step_number"] for checkpoint in listed(client, job, "checkpoints")] == [10, 1]


def test_a_file_expires_only_once_no_job_needs_it(stage, client, job):
    file_id = stage.job(job).training_file_id
    for status in (200, 404):
        stage.change(FileRow, file_id, expires_at=time.time(), next_run_at=0)
        stage.reconcile()
        assert client.get(f"/v1/files/{file_id}/content").status_code == status
        if status == 200:
            stage.finish(job)
    assert not stage.platform.blobs.keys(f"tenants/{stage.job(job).tenant_id}/files/")
