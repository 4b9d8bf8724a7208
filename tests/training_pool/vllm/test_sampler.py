"""Several tenants on one real vLLM."""

import re
import threading

import httpx
import pytest
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.server import eventually
from tests.support.vllm_pool import VLLM, follows, kill_with_workers, sample, vllm_processes, vllm_replica
from tests.training_pool.test_operations import STEP, cross_entropy
from tunery.runner.pool_client import PoolFailedError
from tunery.schemas import pool_operations as wire
from tunery.schemas.attempts import TrainingPoolSpec
from tunery.schemas.base import InvalidInputError
from tunery.schemas.models import ADAPTER_WEIGHTS
from tunery.schemas.pool_layouts import PoolLayout
from tunery.schemas.pool_tickets import Ticket

SMALL = wire.Sample(prompts=[wire.Prompt(token_ids=[5, 6, 7], count=6)], max_tokens=6, seed=0)
# The schema keeps each answer from ending before `max_tokens`.
HUGE = wire.Sample(
    prompts=[wire.Prompt(token_ids=[1], count=256, schema_index=0)],
    schemas=[{"type": "array", "items": {"const": 1}, "minItems": 2000}],
    max_tokens=1500,
)


def assert_follows_its_adapter(client):
    answers = sample(client, SMALL)
    assert len({tuple(answer.token_ids) for answer in answers}) > 1
    assert all(follows(client, SMALL, answers))


def scaled_adapter(entry, folder, factor):
    tensors = load_file(tiny.save_adapter(entry, folder) / ADAPTER_WEIGHTS)
    save_file({name: tensor * factor for name, tensor in tensors.items()}, folder / ADAPTER_WEIGHTS)
    return folder


@pytest.mark.long
@pytest.mark.timeout(600)
def test_tenants_share_a_vllm_and_none_holds_up_or_fails_another(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    entry = tiny.build(tmp_path / "model", head_size=32).model_copy(update={"context_length": 2048})
    spec = TrainingPoolSpec(base_model=entry, key="", vllm_command=str(VLLM), max_rank=16, max_adapters=3)
    published = tmp_path / "published"
    stopping = threading.Event()
    with vllm_replica(spec, PoolLayout(), tmp_path / "replica", stopping=stopping) as replica:
        (vllm,) = replica.pool.sampler.servers
        limits = replica.pool.sampler.limits

        def running():
            return float(
                re.search(r"^vllm:num_requests_running\S* (\S+)", httpx.get(f"{vllm.url}/metrics").text, re.M)[1]
            )

        def seconds(name):
            return replica.adapters.report().shares[name].seconds

        huge, small = (
            replica.adapter("huge", rank=16),
            replica.adapter("small", scaled_adapter(entry, tmp_path / "a", 1)),
        )
        endless = huge.sample(HUGE)[-1]
        eventually(lambda: running() == limits.sequences - limits.reserved_sequences, 120)
        before = seconds("huge")
        for _ in range(3):
            assert_follows_its_adapter(small)
            small.forward_backward(cross_entropy([5, 6, 7]))
            small.optim_step(STEP)
        assert not endless.done() and seconds("small") < seconds("huge") - before

        # More adapters than vLLM has slots, each of which fails in its own way.
        for name, factor in [("nan", float("nan")), ("overflow", 1e30)]:
            with pytest.raises(FloatingPointError):
                sample(replica.adapter(name, scaled_adapter(entry, tmp_path / name, factor)), SMALL)
        with pytest.raises(InvalidInputError, match="refused"):
            sample(replica.adapter("schema"), HUGE.model_copy(update={"schemas": [{"$ref": "#/nowhere"}]}))
        assert_follows_its_adapter(small)

        assert not endless.done()
        huge.abandon()
        eventually(lambda: running() == 0, 20)
        report = replica.adapters.report()
        assert sum(share.seconds for share in report.shares.values()) == pytest.approx(report.busy_seconds)
        assert_follows_its_adapter(huge)
        eventually(lambda: [folder.name for folder in published.glob("small-*")] == ["small-3"])

        # vLLM may yet read the files of an adapter whose requests were aborted, so those stay for a while.
        assert_follows_its_adapter(replica.adapter("calm"))
        replica.adapters.drop(["huge", "calm"])
        eventually(lambda: not re.search("huge|calm", httpx.get(f"{vllm.url}/v1/models", headers=vllm.headers).text))
        eventually(lambda: not (published / "calm-0").exists())
        assert (published / "huge-0").exists()

        # Once the replica is told to stop, vLLM's death leaves a job time to save. Otherwise it ends the replica.
        stopping.set()
        kill_with_workers(*vllm_processes(entry))
        samplings = replica.adapters.caller(Ticket("small", "small")).samplings
        number = samplings.number
        small.sample(SMALL)
        eventually(lambda: samplings.number > number)
        small.abandon()
        small.save(tmp_path / "saved")
        assert not replica.faults
        stopping.clear()
        with pytest.raises(PoolFailedError):
            sample(small, SMALL)
        assert isinstance(replica.faults.pop(), ConnectionError)
        assert not replica.faults
