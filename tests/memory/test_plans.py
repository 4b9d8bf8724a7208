"""Plans for the shipped models on real cards' sizes."""

import re
from dataclasses import replace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tunery.catalog.shipped import DIMENSIONS, SHIPPED
from tunery.memory.budget import Capacity, DoesNotFitError
from tunery.memory.demand import TrainingDemand
from tunery.memory.dimensions import Dimensions
from tunery.memory.footprints import GIB, PROCESS_BYTES, Footprints, usable
from tunery.memory.serving import check_merge, plan_embedded, plan_vllm
from tunery.memory.training import plan_training
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.pool_layouts import PoolGpus

ENTRIES = {entry.id: entry for entry in SHIPPED if entry.hardware_profile == "gpu"}
FOUR, EIGHT = "Qwen/Qwen3-4B", "Qwen/Qwen3-8B"
L4 = Capacity(22 * GIB)  # the least that a card sold as 24 GB has
cards = st.integers(8, 141).map(lambda size: Capacity(size * GIB))
models = st.sampled_from(sorted(ENTRIES))


def demand(name, prompt=512, method="reinforcement", **settings):
    return TrainingDemand(ENTRIES[name], DIMENSIONS[name], Hyperparameters(**settings), method, prompt)


def test_qwen3_4b_trains_merges_and_serves_within_24_gb():
    plan = plan_training(demand(FOUR, 8192, max_completion_tokens=4096, lora_rank=64), L4, with_vllm=True)
    assert plan.peak_bytes < usable(L4.bytes, "cuda") and plan.hardware.activation_checkpointing
    check_merge(ENTRIES[FOUR], DIMENSIONS[FOUR], L4, 64)
    pool = plan_vllm(ENTRIES[FOUR], DIMENSIONS[FOUR], L4, 32)
    assert (pool.context_length, pool.adapter_slots) == (32_768, 8)


def test_qwen3_8b_merges_and_serves_within_24_gb_with_a_shorter_context():
    entry, model = ENTRIES[EIGHT], DIMENSIONS[EIGHT]
    check_merge(entry, model, L4, 64)
    shared, dedicated = plan_vllm(entry, model, L4, 32), plan_vllm(entry, model, L4, 0)
    assert 16_384 < shared.context_length < dedicated.context_length < 32_768
    assert shared.cache_bytes > shared.context_length * 144 * 1024
    assert (shared.adapter_slots, dedicated.adapter_slots) == (2, 0)
    assert plan_embedded(entry, model, L4, 32).context_length > 8192
    with pytest.raises(DoesNotFitError, match=r"in float32 needs 3\d\.\d GiB of memory, and the GPU has 22\.0 GiB"):
        plan_vllm(entry.in_precision("float32"), model, L4, 0)


def test_two_gpus_serve_what_one_cannot():
    with pytest.raises(DoesNotFitError):
        plan_vllm(ENTRIES[EIGHT], DIMENSIONS[EIGHT], Capacity(16 * GIB), 32)
    assert plan_vllm(ENTRIES[EIGHT], DIMENSIONS[EIGHT], Capacity(16 * GIB, gpus=2), 32).context_length == 32_768


def test_a_job_has_a_vllm_only_where_that_would_not_be_starved_and_a_large_card_recomputes_nothing():
    job = demand(EIGHT, 2048, max_completion_tokens=2048)
    small, large = (plan_training(job, Capacity(size * 10**9), with_vllm=True) for size in (40, 80))
    assert small.vllm is None and large.vllm.cache_tokens >= 32 * 4096
    assert large.hardware.recompute_above >= large.hardware.training_tokens >= 2048


def test_an_open_ended_job_gets_the_context_that_fits():
    context = plan_training(replace(demand(EIGHT), open_ended=True), L4).context_length
    plan_training(demand(EIGHT, context - 256), L4)
    with pytest.raises(DoesNotFitError):
        plan_training(demand(EIGHT, context - 255), L4)


@given(
    models, cards, st.integers(1, 24_000), st.integers(1, 8000), st.integers(1, 64), st.booleans(), st.integers(0, 2)
)
def test_a_job_is_planned_within_its_card_or_refused_with_remedies_that_each_work(
    name, card, prompt, answer, rank, vllm, staleness
):
    asked = {"prompt": prompt, "max_completion_tokens": answer, "lora_rank": rank, "max_staleness": staleness}
    assume(prompt + answer <= ENTRIES[name].context_length)  # admission refuses any other job
    try:
        plan = plan_training(demand(name, **asked), card, vllm)
    except DoesNotFitError as error:
        remedies = {"max_completion_tokens": "tokens to", "prompt": "prompts within", "lora_rank": "lora_rank to"}
        for setting, words in remedies.items():
            if found := re.search(rf"{words} ([\d,]*\d)", error.message):
                plan_training(demand(name, **asked | {setting: int(found[1].replace(",", ""))}), card)
        if found := re.search(r"train it on (\d+) GPUs", error.message):
            plan_training(demand(name, **asked), replace(card, pool=PoolGpus(per_node=int(found[1]))), vllm)
        plan_training(demand(name, **asked), Capacity(int(float(error.message.split()[-2]) * GIB)))
        return
    assert plan.peak_bytes + PROCESS_BYTES["cuda"] * bool(plan.vllm) <= usable(card.bytes, "cuda")
    assert min(plan.hardware.largest_pass, plan.hardware.sampling_tokens) >= prompt + answer
    assert not plan.vllm or plan.vllm.cache_tokens >= plan.vllm.context_length >= prompt + answer


@given(models, st.integers(22, 141), st.integers(0, 64))
def test_an_engine_has_room_for_its_context_and_its_adapters(name, gigabytes, adapters):
    entry, model, card = ENTRIES[name], DIMENSIONS[name], Capacity(gigabytes * GIB)
    assume(2 * model.weights < card.bytes - 6 * GIB)
    vllm, embedded = plan_vllm(entry, model, card, adapters), plan_embedded(entry, model, card, adapters)
    assert vllm.cache_tokens > vllm.context_length and 0.9 < vllm.memory_share < 0.95
    assert bool(vllm.adapter_slots) == bool(embedded.loaded_adapters) == bool(adapters)
    held = Footprints(model, entry.hardware).embedded_engine(
        embedded.cache_tokens, embedded.loaded_adapters, 64, entry.context_length
    )
    assert embedded.cache_tokens >= embedded.context_length and held <= usable(card.bytes, "cuda")


@pytest.mark.parametrize("block_tokens", [528, 640])
def test_vllm_has_blocks_for_the_states_of_linear_attention(block_tokens):
    """In vLLM, a Qwen3.5 state takes three blocks. It refuses to start with fewer blocks than sequences."""
    name = "Qwen/Qwen3.5-9B"
    pools = [plan_vllm(ENTRIES[name], DIMENSIONS[name], Capacity(size * GIB // 4), 32) for size in range(86, 140)]
    job = plan_training(demand(name), Capacity(80 * GIB), with_vllm=True).vllm
    assert job.sequences >= 32
    for plan in [job, *pools]:
        blocks = plan.cache_tokens // block_tokens - 1  # vLLM sets one aside
        assert blocks >= plan.sequences > plan.reserved_sequences
        assert blocks >= -(-plan.context_length // block_tokens) + 3 * 3


def test_a_config_is_read_through_its_text_part_with_its_experts_and_a_bad_size_is_named():
    text = {"hidden_size": 64, "num_attention_heads": 4, "num_experts": 8, "moe_intermediate_size": 32}
    model = Dimensions.of({"model_type": "other", "text_config": text})
    assert (model.head_size, model.inner, model.experts, model.fast_path) == (16, 32, 8, False)
    with pytest.raises(ValueError, match="hidden_size must be"):
        Dimensions.of({"hidden_size": "wide"})


def test_the_embedded_engines_adapters_leave_most_of_the_room_to_its_cache():
    entry = next(each for each in SHIPPED if each.id.endswith("360M-Instruct"))
    plan = plan_embedded(entry, DIMENSIONS[entry.source], Capacity(8 * GIB), 32)
    assert plan.cache_tokens > 4 * entry.context_length and 8 <= plan.loaded_adapters < 32
