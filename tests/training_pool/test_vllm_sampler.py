"""Several tenants on one real vLLM."""

import re
import threading
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.server import eventually
from tests.training_pool.test_operations import STEP, cross_entropy
from tunery.engine.model import load_model
from tunery.engine.replica.processes import kill_tree
from tunery.runner.pool_client import PoolFailedError
from tunery.schemas import pool_operations as wire
from tunery.schemas.attempts import TrainingPoolSpec
from tunery.schemas.base import InvalidInputError
from tunery.schemas.models import ADAPTER_WEIGHTS
from tunery.schemas.pool_tickets import Ticket
from tunery.training_pool.vllm.process import running_vllm
from tunery.training_pool.vllm.sampler import VllmSampler

VLLM = Path(__file__).parents[2] / "infra/vllm-on-cpu"
SMALL = wire.Sample(prompts=[wire.Prompt(token_ids=[5, 6, 7], count=6)], max_tokens=6, seed=0)
# The schema keeps each answer from ending before `max_tokens`.
HUGE = wire.Sample(
    prompts=[wire.Prompt(token_ids=[1], count=256, schema_index=0)],
    schemas=[{"type": "array", "items": {"const": 1}, "minItems": 2000}],
    max_tokens=1500,
)


def sample(client, request):
    return [client.result(row) for row in client.sample(request)]


def assert_follows_its_adapter(client):
    """Sample, and hold vLLM's logprobs to the learner's."""
    answers = sample(client, SMALL)
    assert len({tuple(answer.token_ids) for answer in answers}) > 1
    sequences = [answer.token_ids for answer in answers]
    data = [
        wire.Datum(token_ids=[5, 6, 7, *ids[:-1]], positions=list(range(2, 2 + len(ids))), targets=ids)
        for ids in sequences
    ]
    for answer, logprobs in zip(answers, client.forward(wire.Forward(data=data)).logprobs, strict=True):
        assert answer.logprobs == pytest.approx(logprobs, abs=0.02)


def scaled_adapter(entry, folder, factor):
    tensors = load_file(tiny.save_adapter(entry, folder) / ADAPTER_WEIGHTS)
    save_file({name: tensor * factor for name, tensor in tensors.items()}, folder / ADAPTER_WEIGHTS)
    return folder


@pytest.mark.long
@pytest.mark.timeout(600)
def test_tenants_share_a_vllm_and_none_holds_up_or_fails_another(start_replica, tmp_path):
    entry = tiny.build(tmp_path / "model", head_size=32).model_copy(update={"context_length": 2048})
    spec = TrainingPoolSpec(base_model=entry, key="", vllm_command=str(VLLM), max_rank=16, max_adapters=3)
    published = tmp_path / "published"
    stopping = threading.Event()
    with running_vllm(spec, entry.context_length, lambda: None) as vllm:
        replica = start_replica(
            load_model(entry), sampler=lambda model, meter: VllmSampler(vllm, model, meter, published, stopping)
        )

        def running():
            return float(
                re.search(r"^vllm:num_requests_running\S* (\S+)", httpx.get(f"{vllm.url}/metrics").text, re.M)[1]
            )

        def seconds(name):
            return replica.adapters.report().shares[name].seconds

        with closing(replica.pool.sampler):
            huge, small = (
                replica.adapter("huge", rank=16),
                replica.adapter("small", scaled_adapter(entry, tmp_path / "a", 1)),
            )
            endless = huge.sample(HUGE)[-1]
            eventually(lambda: running() == vllm.limits.sequences - vllm.limits.reserved_sequences, 120)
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
            assert [folder.name for folder in published.glob("small-*")] == ["small-3"]

            # vLLM may yet read the files of an adapter whose requests were aborted, so those stay for a while.
            assert_follows_its_adapter(replica.adapter("calm"))
            replica.adapters.drop(["huge", "calm"])
            eventually(
                lambda: not re.search("huge|calm", httpx.get(f"{vllm.url}/v1/models", headers=vllm.headers).text)
            )
            eventually(lambda: not (published / "calm-0").exists())
            assert (published / "huge-0").exists()

            # Once the replica is told to stop, vLLM's death leaves a job time to save. Otherwise it ends the replica.
            stopping.set()
            kill_tree(vllm.process)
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
