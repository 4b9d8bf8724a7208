"""The plans of shared replicas, and which jobs are placed on them."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.memory.test_plans import EIGHT, ENTRIES, FOUR, cards, demand, models
from tests.memory.test_refusals import on_card, on_sqlite
from tests.support.staged import MODULES
from tunery.catalog.shipped import DIMENSIONS
from tunery.memory.budget import Capacity, DoesNotFitError
from tunery.memory.footprints import GIB, PROCESS_BYTES, usable
from tunery.memory.shared_training import USUAL_RANK, SharedDemand, plan_shared, suits
from tunery.memory.training import plan_training

SHAPE = {
    "size": dict.fromkeys(["layers", "body_weights", "head_weights", "attention_width", "cache_width"], 1),
    "training": {"rows": 1, "mean": 20, "quantiles": [20], "longest": 20},
}


def shared(name, max_rank=64, max_adapters=8, with_vllm=True, bits=16):
    return SharedDemand(ENTRIES[name], DIMENSIONS[name], bits, max_rank, max_adapters, with_vllm)


@given(models, cards, st.integers(16, 256), st.integers(1, 64), st.booleans(), st.sampled_from([4, 8, 16]))
def test_a_shared_replica_is_planned_within_its_card_or_refused(name, card, rank, adapters, with_vllm, bits):
    asked = shared(name, rank, adapters, with_vllm, bits)
    try:
        plan = plan_shared(asked, card)
    except DoesNotFitError as error:
        plan_shared(asked, Capacity(int(float(error.message.split()[-2]) * GIB)))
        return
    assert plan.peak_bytes + PROCESS_BYTES["cuda"] * bool(plan.vllm) <= usable(card.bytes, "cuda")
    assert min(plan.hardware.largest_pass, plan.hardware.sampling_tokens) >= plan.context_length
    assert plan.adapters.takes(USUAL_RANK, with_reference=True) and not plan.adapters.takes(rank + 1, False)
    if plan.vllm:
        assert plan.vllm.cache_tokens > plan.vllm.context_length == plan.context_length and bits == 16
        assert plan.vllm.adapter_slots >= min(2, adapters) and plan.vllm.sequences > plan.vllm.reserved_sequences


@given(models, cards, st.integers(1, 24_000), st.integers(1, 8000), st.integers(1, 64), st.booleans())
def test_a_job_shares_only_if_it_keeps_its_length_and_its_vllm(name, card, prompt, answer, rank, open_ended):
    job = replace(demand(name, prompt, max_completion_tokens=answer, lora_rank=rank), open_ended=open_ended)
    if suits(shared(name), job, card):
        plan, alone = plan_shared(shared(name), card), plan_training(job, card, with_vllm=True)
        assert plan.context_length >= min(alone.context_length, math.inf if open_ended else prompt + answer)
        assert plan.adapters.takes(rank, with_reference=False) and (plan.vllm or not alone.vllm)


@pytest.mark.parametrize(
    ("name", "gigabytes", "job", "expected"),
    [
        (EIGHT, 80, demand(EIGHT, 1024, max_completion_tokens=1024), True),
        (EIGHT, 80, replace(demand(EIGHT), open_ended=True), True),
        (EIGHT, 80, demand(EIGHT, lora_rank=64), False),
        (FOUR, 24, demand(FOUR), True),
        (FOUR, 24, replace(demand(FOUR), open_ended=True), False),
        (EIGHT, 24, demand(EIGHT, 2000, "supervised"), True),
        (EIGHT, 24, demand(EIGHT, 1024, max_completion_tokens=1024), False),
        (EIGHT, 16, demand(EIGHT), False),
    ],
)
def test_which_jobs_share(name, gigabytes, job, expected):
    assert suits(shared(name), job, Capacity(gigabytes * 10**9)) == expected


@on_sqlite
def test_a_job_that_a_shared_replica_would_not_hold_gets_one_to_itself_and_is_told(platform):
    stage = on_card(platform, 24)
    told = []
    for answer_tokens in (16, 6000):
        client = stage.tenant()
        job = stage.submit(client, EIGHT, max_completion_tokens=answer_tokens)
        stage.reconcile()
        admission = {"training_rows": 1, "modules": MODULES, "shape": SHAPE}
        stage.workload(job).post("result", json={"admission": admission}).raise_for_status()
        stage.reconcile()
        told.append("a machine to itself" in client.get(f"/v1/fine_tuning/jobs/{job}/events").text)
        assert stage.job(job).too_large_to_share == told[-1]
    assert told == [False, True]
