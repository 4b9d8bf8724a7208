"""How the memory plan divides several GPUs between a training pool's learner and its samplers."""

from dataclasses import replace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.memory.test_plans import EIGHT, ENTRIES, demand, models
from tunery.catalog.shipped import DIMENSIONS
from tunery.memory.budget import Capacity, DoesNotFitError
from tunery.memory.footprints import PROCESS_BYTES, usable
from tunery.memory.layouts import unplanned_layout
from tunery.memory.shared_training import SharedDemand, plan_shared, suits
from tunery.memory.training import plan_training
from tunery.schemas.pool_layouts import PoolGpus

DENSE, MIXTURE = "Qwen/Qwen3-32B", "Qwen/Qwen3-30B-A3B"


def cards(gigabytes=80, **gpus):
    return Capacity(gigabytes * 10**9, pool=PoolGpus(**gpus))


def shape(layout):
    return layout.learner_ranks, layout.ranks_per_copy, layout.sampler_replicas, layout.tensor_parallel


@pytest.mark.parametrize("name", [DENSE, MIXTURE])
def test_eight_80_gb_cards_train_the_large_qwen3_models_with_their_whole_context(name):
    eight = cards(per_node=8)
    plan = plan_training(replace(demand(name), open_ended=True), eight, with_vllm=True)
    assert shape(plan.layout) == (4, 4, 2, 2)
    assert plan.context_length == plan.vllm.context_length == 32_768 < plan.vllm.cache_tokens // 4
    assert "over 4 of them with FSDP2, since one GPU would have room for sequences of only" in plan.layout.explanation
    assert "2 replicas with tensor parallelism over 2 GPUs" in plan.layout.explanation
    shared = SharedDemand(ENTRIES[name], DIMENSIONS[name], 16, 64, 8, with_vllm=True)
    assert shape(plan_shared(shared, eight).layout) == (4, 4, 2, 2)
    assert suits(shared, demand(name, 1024, max_completion_tokens=1024), eight)


@pytest.mark.parametrize(
    ("job", "capacity", "expected"),
    [
        (demand(EIGHT), cards(per_node=2), (1, 1, 1, 1)),
        (demand(EIGHT), cards(per_node=8), (4, 1, 4, 1)),
        (demand(EIGHT, method="supervised"), cards(per_node=8, for_samplers=4), (8, 1, 0, 1)),
        (demand(EIGHT), cards(per_node=8, for_samplers=0), (8, 1, 0, 1)),
        (demand(EIGHT), cards(per_node=8, for_samplers=6, sampler_replicas=3), (2, 1, 3, 2)),
        (demand(EIGHT), cards(per_node=4, always_shard=True), (2, 2, 2, 1)),
        (demand(EIGHT, base_bits=4), cards(per_node=4, always_shard=True), (4, 1, 0, 1)),
        (demand(DENSE), cards(48, per_node=2), (2, 2, 0, 1)),
        (demand(DENSE, 16_000), cards(per_node=8, nodes=4), (16, 8, 8, 2)),  # no copy spans two nodes
        (demand(DENSE, 16_000), cards(nodes=3), (2, 2, 1, 1)),  # nor does a sampler, but here a copy must
    ],
)
def test_the_layout_follows_from_the_model_the_job_and_what_the_operator_asks(job, capacity, expected):
    assert shape(plan_training(job, capacity, with_vllm=True).layout) == expected


def test_what_cannot_be_laid_out_is_refused_with_its_cause():
    with pytest.raises(DoesNotFitError, match=r"each of its 2 GPUs has 22\.4 GiB.* train it on 8 GPUs"):
        plan_training(demand(DENSE), cards(24, per_node=2), with_vllm=True)
    for gpus in ({"for_samplers": 3, "sampler_replicas": 1}, {"for_samplers": 1}):
        with pytest.raises(DoesNotFitError, match="set aside for sampling"):
            plan_training(demand(DENSE), cards(48, per_node=8, **gpus), with_vllm=True)


def test_with_no_plan_a_replica_has_only_what_the_operator_asks_for():
    assert shape(unplanned_layout(PoolGpus(nodes=2), with_vllm=True)) == (2, 1, 0, 1)
    assert shape(unplanned_layout(PoolGpus(per_node=4, for_samplers=2, always_shard=True), True)) == (2, 2, 2, 1)
    assert shape(unplanned_layout(PoolGpus(per_node=4, for_samplers=2), with_vllm=False)) == (4, 1, 0, 1)


@given(models, st.integers(16, 141), st.integers(1, 3), st.integers(1, 8), st.integers(1, 24_000), st.booleans())
def test_a_layout_uses_each_gpu_once_and_fits_it(name, gigabytes, nodes, per_node, prompt, open_ended):
    job = replace(demand(name, prompt), open_ended=open_ended)
    assume(nodes * per_node > 1 and job.longest <= job.entry.context_length)
    capacity = cards(gigabytes, nodes=nodes, per_node=per_node)
    try:
        plan = plan_training(job, capacity, with_vllm=True)
    except DoesNotFitError:
        with pytest.raises(DoesNotFitError):  # a little less, since NCCL takes some of each card
            plan_training(job, cards(gigabytes - 2))
        return
    layout = plan.layout
    for node in range(nodes):
        samplers = layout.sampler_gpus_on(node)
        assert [*range(len(layout.ranks_on(node))), *samplers] == list(range(per_node))
        assert len(samplers) % layout.tensor_parallel == 0
    assert layout.learner_ranks % layout.ranks_per_copy == 0
    beside = PROCESS_BYTES["cuda"] if plan.vllm and not layout.sampler_replicas else 0
    assert plan.peak_bytes + beside <= usable(capacity.bytes, "cuda")
    assert plan.context_length >= job.longest
    assert not plan.vllm or plan.vllm.cache_tokens >= plan.vllm.context_length >= job.longest
