"""Fits a training pool's vLLM to GPUs that it has to itself."""

from tunery.memory.budget import Capacity
from tunery.memory.footprints import Footprints, usable
from tunery.memory.layouts import unplanned_samplers
from tunery.memory.serving import CONTEXT_STEP, VLLM_CACHE_MARGIN, VLLM_SPARE_STATES, VllmPlan, vllm_rank
from tunery.schemas.models import CatalogEntry

SEQUENCES = 256
BATCHED_TOKENS = 8192
TENSOR_PARALLEL_SIZES = (1, 2, 4, 8, 16)


def plan_samplers(
    entry: CatalogEntry, footprints: Footprints, capacity: Capacity, contexts: range, slots: int, rank: int
) -> dict[int, VllmPlan | None]:
    """Return the plan of one of vLLM's replicas for each tensor-parallel size that has room for it.

    It gets the longest of the `contexts` that fits, and `slots` adapters of this rank. The rest is KV cache.
    """
    if entry.hardware.device == "cpu":
        return unplanned_samplers(capacity.pool)
    model = footprints.model
    room = usable(capacity.bytes, "cuda")
    plans: dict[int, VllmPlan | None] = {}
    for size in TENSOR_PARALLEL_SIZES:
        # vLLM divides the heads between the GPUs. It repeats key-value heads that are fewer than those.
        if model.heads % size or max(size, model.key_heads) % min(size, model.key_heads) or model.inner % size:
            continue
        cache_bytes = room - footprints.vllm(SEQUENCES, BATCHED_TOKENS, size, entry.quantisation)
        cache_bytes -= slots * footprints.vllm_slot(vllm_rank(rank))
        cache_tokens = cache_bytes // (footprints.cache_bytes_per_token // min(size, model.key_heads))
        longest = int((cache_tokens - VLLM_SPARE_STATES * footprints.vllm_state_tokens) / VLLM_CACHE_MARGIN)
        context = min(contexts[-1], longest // CONTEXT_STEP * CONTEXT_STEP)
        if context >= max(contexts[0], model.least_context(contexts[-1])):
            plans[size] = VllmPlan(
                bytes=room,
                card_bytes=capacity.card_bytes or capacity.bytes,
                context_length=context,
                cache_tokens=cache_tokens,
                cache_bytes=cache_bytes,
                adapter_slots=slots,
                sequences=footprints.vllm_sequences(cache_tokens, SEQUENCES),
                batched_tokens=BATCHED_TOKENS,
            )
    return plans
