"""The operator's setting for the highest rank: what it allows, and what follows when it is raised or lowered."""

from pathlib import Path

import pytest

from tests.support import tasks, tiny
from tests.support.reference import assert_served_like_peft
from tests.support.server import Server
from tests.support.tasks import MODEL
from tunery.api.guard import body_limit
from tunery.catalog.shipped import DIMENSIONS
from tunery.core import attempts
from tunery.engine.replica.commands import engine_command
from tunery.memory.budget import Capacity
from tunery.memory.footprints import GIB
from tunery.memory.serving import plan_embedded, plan_vllm
from tunery.operations.doctor import run_quick_checks
from tunery.schemas.attempts import TOKEN_VARIABLE, URL_VARIABLE, EngineSpec
from tunery.schemas.deployments import ReplicaRange
from tunery.serving.adapters.tables import AdapterRow
from tunery.serving.pools import service as pools

VLLM = Path(__file__).parents[3] / "infra/vllm-on-cpu"
READY = {"progress": 1, "ports": {"engine": 1, "agent": 2}}


def creations(client, rank):
    file = client.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": b"{}"}).json()
    trainer = {"name": f"rank-{rank}", "model": MODEL, "hyperparameters": {"lora_rank": rank}}
    return [
        client.post("/v1/fine_tuning/jobs", json=tasks.job_body(file["id"], lora_rank=rank)),
        client.post("/v1/trainers", json=trainer),
    ]


@pytest.mark.parametrize("limit", [64, 200])
def test_a_tenant_is_told_the_limit_and_held_to_it(stage, limit):
    stage.platform.settings.max_lora_rank = limit
    client = stage.tenant()
    assert client.get(f"/v1/models/{MODEL}").json()["max_lora_rank"] == limit
    assert [reply.status_code for reply in creations(client, limit)] == [200, 200]
    for reply in creations(client, limit + 1):
        error = reply.json()["error"]
        assert (reply.status_code, error["code"], error["param"]) == (400, "rank_too_high", "lora_rank")
        assert f"allows is {limit}." in error["message"]


def test_an_upload_may_grow_with_the_rank():
    assert [body_limit("/v1/adapters", rank) / GIB for rank in (16, 64, 256)] == [2, 2, 8]


def test_an_engine_is_started_and_planned_for_the_highest_rank(tiny_entry, tmp_path):
    spec = EngineSpec(base_model=tiny_entry, engine="vllm", vllm_command="vllm", api_key="", max_adapters=2)
    assert "max_rank" not in spec.model_dump()  # which a replica of the previous release would refuse
    command = engine_command(spec.model_copy(update={"max_rank": 100}), "127.0.0.1", 1, tmp_path)
    assert command[command.index("--max-lora-rank") + 1] == "128"
    sizes = (
        tiny_entry.model_copy(update={"hardware_profile": "gpu", "context_length": 32_768}),
        DIMENSIONS["Qwen/Qwen3-8B"],
        Capacity(40 * GIB),
        32,
    )
    assert plan_vllm(*sizes, 256).cache_tokens < 0.6 * plan_vllm(*sizes).cache_tokens
    assert plan_embedded(*sizes, 256).loaded_adapters < plan_embedded(*sizes).loaded_adapters / 3


def test_raising_the_limit_replaces_running_replicas_one_at_a_time_and_lowering_it_replaces_none(stage):
    pool_id = pools.scale_pool(stage.platform, MODEL, ReplicaRange(min_replicas=2)).id

    def replicas():
        stage.reconcile()
        with stage.platform.db.read() as session:
            return attempts.unended(session, pool_id)

    def agent(replica):
        environment = stage.compute.workloads[replica.id].environment
        return stage.client(environment[TOKEN_VARIABLE], environment[URL_VARIABLE])

    def beat(*beating, **more):
        for replica in beating:
            agent(replica).post("heartbeat", json=READY | more).raise_for_status()

    first, second = replicas()
    beat(first, second, first, second)
    assert [replica.serving for replica in replicas()] == [True, True]
    stage.platform.settings.max_lora_rank = 256
    beat(first, second)
    assert [replica.serving for replica in replicas()] == [False, True, False]
    stage.change(type(first), first.id, draining_at=1)
    beat(second)
    _, third = replicas()
    assert agent(third).get("spec").json()["max_rank"] == 256
    assert [replica.serving for replica in replicas()] == [True, False]
    beat(third, max_rank=256)
    stage.platform.settings.max_lora_rank = 64
    beat(second)
    beat(third, max_rank=256)
    assert [replica.serving for replica in replicas()] == [True, True]
    stage.platform.settings.max_lora_rank = 256
    beat(second)
    assert [replica.serving for replica in replicas()] == [False, True, False]


def test_lowering_the_limit_loses_no_job_and_no_adapter(stage):
    settings = stage.platform.settings
    settings.max_lora_rank = 128
    client = stage.tenant()
    job = stage.admit(stage.submit(client, lora_rank=128))
    settings.max_lora_rank = 64
    stage.checkpoint(job, 1).raise_for_status()
    (adapter,) = client.get("/v1/adapters").json()["data"]
    stage.change(AdapterRow, adapter["id"], rank=128)
    stage.compute.close = lambda: None
    with client:  # which starts the gateway
        refusal = client.post("/v1/completions", json={"model": adapter["model"], "prompt": "a"}).json()["error"]
    listed = client.get(f"/v1/models/{adapter['model']}").json()
    assert refusal["code"] == "rank_too_high"
    assert listed["cannot_serve"] == listed["cannot_train"] == refusal["message"]
    assert client.get(f"/v1/adapters/{adapter['id']}/content").is_success
    assert client.post("/v1/deployments", json={"model": adapter["model"]}).is_success
    check = next(check for check in run_quick_checks(settings) if check.name == "Highest rank")
    assert not check.passed
    assert "TUNERY_MAX_LORA_RANK to 128" in check.detail


@pytest.mark.services
@pytest.mark.long
@pytest.mark.parametrize("engine", ["embedded", "vllm"])
def test_rank_256_is_imported_trained_and_served(tmp_path, engine):
    (tmp_path / "model").mkdir()
    entry = tiny.build(tmp_path / "model", head_size=32)  # vLLM has no kernel for smaller heads
    saved = tiny.save_adapter(entry, tmp_path / "saved", use_rslora=True, rank_pattern={"v_proj": 256})
    settings = {"engine": engine, "vllm_command": VLLM, "cold_start_seconds": 500, "max_lora_rank": 256}
    with Server(tmp_path / "data", entry, **settings) as server:
        tenant = server.tenant()
        imported = tenant.sdk.adapters.upload(MODEL, saved)
        job = tenant.sdk.jobs.wait(tasks.start(tenant, model=imported.model, max_steps=1, lora_rank=256))
        messages = [{"role": "user", "content": "hi"}]
        assert_served_like_peft(tenant, imported.model, entry.source, messages, saved, download=False)
        assert_served_like_peft(tenant, job.fine_tuned_model, entry.source, messages, tmp_path / "trained")
