"""A model's log: its order, its limits, what a new runner replays, and what is billed."""

import time
from unittest.mock import Mock

import pytest

from tests.support.tasks import MODEL
from tests.support.tinker_training import StagedModel, batch_body
from tunery.accounts.tables import TenantRow
from tunery.api.routes.tinker import futures
from tunery.runner.pool_client import PoolOutOfMemoryError
from tunery.runner.tinker.loop import _Runner
from tunery.tinker_api.sampling.service import Samples
from tunery.tinker_api.tables import SamplerRow
from tunery.tinker_api.training import log
from tunery.tinker_api.training.reconciler import GAP_SECONDS, IDLE_SECONDS, Standing, next_action
from tunery.trainer_jobs.jobs.service import request_cancel
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.trainer_jobs.review.revisions import request_pause

pytestmark = pytest.mark.long_on("postgres")


def billed_seconds(model):
    lines = model.client.get("/v1/usage").json()["data"]
    return sum(line["quantity"] for line in lines if line["meter"] == "training_seconds")


def stored_for_jobs(model):
    return model.client.get("/v1/storage/largest", params={"kind": "jobs"}).json()["data"][0]["bytes"]


def test_requests_run_once_in_the_order_of_their_numbers_and_no_gap_holds_them_for_ever(model):
    step = model.send("optim_step", 3)
    assert model.send("forward_backward", 2, weights=None).status_code == 400
    assert model.work() == []
    first = model.send("forward_backward", 1)
    assert model.send("forward_backward", 1).json() == first.json()
    assert model.work() == ["forward_backward", "optim_step"]
    assert model.result(step) == {"metrics": {"unclipped_grad_l2:mean": 2}}
    assert model.send("optim_step", 3).json() == step.json()
    model.send("optim_step", 5)
    model.reconcile()
    assert model.work() == []
    model.reconcile(idle_seconds=GAP_SECONDS)
    assert model.work() == ["optim_step"]
    assert "too late" in model.send("optim_step", 4).text
    assert model.job.step == 2


def test_a_new_runner_replays_what_no_state_covers_and_each_result_is_billed_once(model):
    for route in ("forward_backward", "optim_step", "forward_backward"):
        model.send(route)
    model.send("forward_backward", forward_only=True)
    model.work(seconds=0.625)
    model.stage.workload(model.job_id).post("tinker/outcomes", json=model.last_outcome).raise_for_status()
    assert billed_seconds(model) == 2
    model.crash()
    assert model.work() == ["again forward_backward", "again optim_step", "again forward_backward"]
    model.checkpoint()
    model.send("forward_backward")
    model.work(seconds=0.5, error="the loss is not finite")
    model.stage.observe_seconds(model.job_id, 100)  # the replay's share
    model.reconcile(idle_seconds=IDLE_SECONDS)
    model.pause()
    assert (model.job.status, billed_seconds(model)) == ("paused", 3)
    failed = model.send("optim_step")
    model.reconcile()
    assert model.work(error="the gradient is not finite") == ["again load", "again forward_backward", "optim_step"]
    assert "not finite" in model.result(failed)["error"]
    model.crash()
    assert model.work() == ["again load"]  # the step that failed cleared the gradient
    assert model.job.step == 1


@pytest.mark.long
def test_the_log_is_bounded_and_counts_as_storage_until_a_state_covers_it(model, monkeypatch):
    monkeypatch.setattr(log, "MAX_PENDING", 2)
    monkeypatch.setattr(log, "MAX_GRADIENT_BYTES", 9000)
    empty = stored_for_jobs(model)
    tokens = [1] * 250
    replies = [model.send("forward_backward", seq_id, tokens=tokens).status_code for seq_id in (2, 3, 4, 1)]
    assert replies == [200, 200, 429, 400]
    assert stored_for_jobs(model) > empty + 6000
    model.work()
    assert "Call optim_step first" in model.send("forward_backward", 4, tokens=tokens).text
    model.run("optim_step")
    model.checkpoint()
    assert stored_for_jobs(model) < empty + 2000


@pytest.mark.long
def test_a_cap_fails_what_waits_and_refuses_more_until_it_is_raised(model):
    model.client.patch("/v1/billing", json={"monthly_cap_micros": 100}).raise_for_status()
    model.send("forward_backward")
    waiting = model.send("optim_step", 3)
    model.work(seconds=1)
    model.reconcile()
    model.pause()
    model.reconcile()
    assert "cap" in model.result(waiting)["error"]
    assert model.send("optim_step").status_code == 402
    model.client.patch("/v1/billing", json={"monthly_cap_micros": None}).raise_for_status()
    model.send("optim_step")
    model.reconcile()
    assert model.work() == ["again forward_backward", "optim_step"]


@pytest.mark.long
def test_an_idle_model_gives_way_to_its_tenants_next_and_ends_with_its_session(model, monkeypatch):
    second = StagedModel(model.stage, monkeypatch, model.client)
    second.send("optim_step")
    model.reconcile(idle_seconds=1)
    model.pause()
    assert (model.job.status, second.work()) == ("paused", ["optim_step"])
    second.close()
    assert (second.job.status, second.job.step, second.job.total_steps) == ("succeeded", 1, 1)
    assert "has ended" in second.send("optim_step").text
    model.post("unload_model", model_id=model.id).raise_for_status()
    model.reconcile()
    assert model.job.status == "succeeded"


@pytest.mark.long
def test_a_loop_that_is_sampling_keeps_its_place_and_one_that_lost_it_is_told_why_it_waits(model, monkeypatch):
    monkeypatch.setattr(futures, "WAIT_SECONDS", 0)
    sampler_id = model.run("save_weights_for_sampler", sampling_session_seq_id=0)["sampling_session_id"]
    model.stage.admit(model.stage.submit(model.client))
    model.reconcile(idle_seconds=2)
    assert model.job.paused_for is None
    model.stage.change(SamplerRow, sampler_id, sampled_at=time.time())
    model.reconcile(idle_seconds=60)
    assert model.job.paused_for is None
    model.stage.change(SamplerRow, sampler_id, sampled_at=time.time() - IDLE_SECONDS)
    model.reconcile()
    model.pause()
    assert model.job.paused_for == "idle"
    request_id = model.send("optim_step").json()["request_id"]
    model.reconcile()
    samples = Samples(model.stage.platform, None, None)  # a stage's app never starts, so it has none
    monkeypatch.setattr(model.stage.app.state, "samples", samples, raising=False)
    reply = model.post("retrieve_future", request_id=request_id).json()
    assert reply["queue_state"] == "paused_capacity"
    assert f"{model.job_id}, is waiting for another of your jobs" in reply["queue_state_reason"]


@pytest.mark.long
def test_a_step_that_the_pool_fails_is_tried_again_with_its_gradient(model):
    model.run("forward_backward")
    model.send("optim_step")
    http = model.stage.workload(model.job_id)
    attempt = Mock(get=lambda path: http.get(path).content)
    attempt.post = lambda path, body, _: http.post(path, json=body.model_dump())
    runner = _Runner(attempt, Mock(seconds=0, **{"optim_step.side_effect": PoolOutOfMemoryError}), 60)
    runner.take_next()
    with pytest.raises(PoolOutOfMemoryError):
        runner.take_next()
    model.crash()
    assert model.work() == ["again forward_backward", "optim_step"]


@pytest.mark.long
def test_only_a_checkpoint_gives_a_model_that_trains_its_retries_back(model):
    model.stage.platform.settings.max_retries = 1
    model.run("optim_step")
    model.crash()
    model.run("optim_step")
    model.checkpoint()
    model.crash()
    model.run("optim_step")
    waiting = model.send("optim_step")
    model.crash()
    model.reconcile()
    assert "That was try 2" in model.result(waiting)["error"]


@pytest.mark.long
def test_a_result_gives_a_model_that_only_scores_its_retries_back(model):
    model.stage.change(JobRow, model.job_id, failures=2, lost_replicas=1)
    model.send("forward_backward", forward_only=True)
    model.work()
    assert (model.job.failures, model.job.lost_replicas) == (0, 0)


@pytest.mark.long
def test_requests_wait_through_a_pause_that_was_asked_for_and_fail_when_the_job_is_cancelled(model):
    request_pause(model.stage.platform, model.job.tenant_id, model.job_id)
    model.pause()
    waiting = model.send("optim_step")
    model.reconcile()
    assert (model.job.status, model.result(waiting)) == ("paused", None)
    request_cancel(model.stage.platform, model.job.tenant_id, model.job_id)
    model.reconcile()
    model.reconcile()
    assert "It is cancelled" in model.result(waiting)["error"]


@pytest.mark.long
def test_a_runners_failure_fails_what_waits_and_the_next_request_tries_again(model):
    waiting = model.send("optim_step")
    error = {"code": "gpu_unavailable", "message": "The GPU is broken."}
    model.stage.workload(model.job_id).post("result", json={"error": error}).raise_for_status()
    model.reconcile()
    model.reconcile()
    assert "The GPU is broken." in model.result(waiting)["error"]
    model.send("optim_step")
    model.reconcile()
    assert model.work() == ["optim_step"]


@pytest.mark.long
def test_dedicated_compute_is_billed_by_the_clock_up_to_each_result(stage, monkeypatch):
    client = stage.tenant()
    tenant_id = StagedModel(stage, monkeypatch, client).job.tenant_id
    stage.change(TenantRow, tenant_id, requires_dedicated_compute=True)
    request_cancel(stage.platform, tenant_id, stage.running()[0])
    model = StagedModel(stage, monkeypatch, client)
    stage.observe_seconds(model.job_id, 7)
    model.run("optim_step")
    model.crash()
    assert billed_seconds(model) == 7


@pytest.mark.long
def test_each_operation_is_billed_for_all_the_pools_gpus(stage, monkeypatch):
    stage.platform.settings.training_cpu_ranks = 4
    model = StagedModel(stage, monkeypatch, stage.tenant())
    for _ in range(2):
        model.send("forward_backward")
    model.work(seconds=0.625)
    assert billed_seconds(model) == 4


def test_a_bad_request_is_refused_by_name_and_holds_nothing_up(model):
    sampled = {"weights": None, "logprobs": [0.0] * 3, "advantages": [1.0] * 3}
    batches = {
        "There is no loss 'dpo'": {"loss": "dpo"},
        "needs 'logprobs'": {"loss": "ppo"},
        "does not take 'mask'": {"mask": [1.0] * 3},
        "no setting 'beta'": {"loss": "ppo", "config": {"beta": 1}, **sampled},
        "is above clip_high_threshold": {"loss": "ppo", "config": {"clip_high_threshold": 0.2}, **sampled},
        "kl_estimator must be k1 or k3": {"loss": "stable_reinforce", "config": {"kl_estimator": 1}, **sampled},
        "beta must be a finite number": {"loss": "dro", "config": {"beta": float("inf")}, **sampled},
        "Only cross_entropy": {"loss": "ppo", "target_tokens": [[1]] * 3, **sampled},
        "the limit is 256": {"tokens": [1] * 257},
        "weights has the shape [2]": {"weights": [1.0] * 2},
        "NaN or infinite": {"weights": [float("nan")] * 3},
        "-100, which is no token": {"target_tokens": [-100, 1, 2]},
    }
    for words, options in batches.items():
        assert words in model.send("forward_backward", **options).json()["detail"]
    others = {
        "optimiser 'dimuon'": model.send("optim_step", optimizer_params={"type": "dimuon"}),
        "pip install tinker": model.post("forward_backward", model_id=model.id),
        "beta1": model.send("optim_step", adam_params={"beta1": 1}),
        "cannot name a checkpoint": model.send("save_weights", path="a/b"),
        "ttl_seconds": model.send("save_weights", path="a", ttl_seconds=5),
        "is not a checkpoint's path": model.send("load_weights", path="/etc", optimizer=False),
        "another account's": model.send("load_weights", path="a", optimizer=False, weights_access_token="t"),
    }
    new = {"session_id": model.session_id, "model_seq_id": 1, "base_model": MODEL, "lora_config": {"rank": 2}}
    head_only = {"rank": 2, "train_mlp": False, "train_attn": False}
    others["train_unembed alone"] = model.post("create_model", **new | {"lora_config": head_only})
    others["64"] = model.post("create_model", **new | {"lora_config": {"rank": 128}})
    others["'dimuon'"] = model.post("create_model", **new, optimizer_config={"type": "dimuon", "version": 1})
    for words, reply in others.items():
        assert (reply.status_code, words in reply.json()["detail"]) == (400, True), reply.text
    model.send("optim_step")
    assert model.work() == ["optim_step"]


def test_nothing_of_a_model_is_open_to_another_tenant_or_to_another_jobs_runner(model, monkeypatch):
    state = model.run("save_weights", path="a")["path"]
    other = StagedModel(model.stage, monkeypatch)
    run = f"/api/v1/training_runs/{model.id}"
    replies = [
        other.client.post("/api/v1/forward_backward", content=batch_body(model.id, 2)),
        other.post("optim_step", model_id=model.id, seq_id=1, adam_params={}),
        other.post("get_info", model_id=model.id),
        other.post("unload_model", model_id=model.id),
        other.post("weights_info", tinker_path=state),
        other.post(
            "create_model", session_id=model.session_id, model_seq_id=0, base_model=MODEL, lora_config={"rank": 2}
        ),
        other.post("load_weights", session_id=other.session_id, model_seq_id=1, path=state, optimizer=True),
        other.send("load_weights", path=state, optimizer=True),
        other.client.get(run),
        other.client.get(f"{run}/checkpoints"),
        other.client.delete(f"{run}/checkpoints/weights/a"),
        other.client.put(f"{run}/checkpoints/weights/a/ttl", json={"ttl_seconds": 3600}),
        model.stage.workload(other.job_id).get(f"inputs/{model.row.resume_state_id}/adapter_config.json"),
    ]
    assert [reply.status_code for reply in replies] == [404] * len(replies)
    assert other.client.get("/api/v1/checkpoints").json()["checkpoints"] == []
    assert other.client.get("/api/v1/training_runs").json()["cursor"]["total_count"] == 1
    plain_job = model.stage.admit(model.stage.submit(model.stage.tenant()))
    assert model.stage.workload(plain_job).get("tinker/next").status_code == 403


@pytest.mark.parametrize(
    ("changes", "action"),
    [
        ({"idle_seconds": 299}, None),
        ({"idle_seconds": 300}, "pause"),
        ({"idle_seconds": 29, "waiting": "job"}, None),
        ({"idle_seconds": 30, "waiting": "job"}, "pause"),
        ({"idle_seconds": 999, "pending": 1}, None),
        ({"is_abandoned": True, "pending": 1}, None),
        ({"is_abandoned": True, "pending": 1, "status": "paused", "paused_for": "request"}, "close"),
        ({"is_abandoned": True, "status": "ending"}, None),
        ({"pending": 1, "paused_for": "budget"}, None),
        ({"pending": 1, "status": "paused"}, None),
    ],
)
def test_a_models_next_action(changes, action):
    usual = {"paused_for": None, "pending": 0, "has_gap": False, "idle_seconds": 0, "is_abandoned": False}
    assert next_action(Standing(**usual | {"status": "running", "waiting": None} | changes)) == action
