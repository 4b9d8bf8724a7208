"""Fits an engine's context, KV cache and adapters to its memory, and checks that merging an adapter fits."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from tunery.memory.budget import Capacity, DoesNotFitError, largest_that_fits, refusal
from tunery.memory.dimensions import Dimensions
from tunery.memory.footprints import GIB, Footprints, usable
from tunery.schemas.models import MAX_RANK, CatalogEntry

ADAPTERS_IN_A_BATCH = 8
# A model with room for a shorter context than this is refused, since few prompts would fit.
MIN_CONTEXT = 2048
CONTEXT_STEP = 256  # a shortened context is a multiple of this
# Where adapters and the cache do not both fit, adapters get this share of what the weights leave.
ADAPTERS_SHARE = 0.25
# vLLM will not start unless one context fits in its cache, which it divides into whole blocks.
VLLM_CACHE_MARGIN = 1.05
# With recurrent layers that one context also needs three states, and a fourth covers the rounding to large blocks.
VLLM_SPARE_STATES = 4
# The sequences and the tokens of one of vLLM's steps. The larger are by the least memory of a GPU that gets them.
_SMALLEST_BATCH = (64, 2048)
_LARGER_BATCHES = {64 * GIB: (256, 8192), 32 * GIB: (256, 2048)}


@dataclass(frozen=True)
class VllmPlan:
    """The sizes to start vLLM with."""

    bytes: int  # on each GPU
    card_bytes: int
    context_length: int
    cache_tokens: int
    cache_bytes: int
    adapter_slots: int  # different adapters in one batch
    sequences: int
    batched_tokens: int
    reserved_sequences: int = 0  # those of `sequences` that a shared pool keeps for tenants that have few

    @property
    def memory_share(self) -> float:
        """vLLM's `--gpu-memory-utilization`, rounded down. vLLM will not start unless this share is free."""
        return int(1000 * self.bytes / self.card_bytes) / 1000


@dataclass(frozen=True)
class EmbeddedPlan:
    """The sizes to start the embedded engine with."""

    context_length: int
    cache_tokens: int
    loaded_adapters: int


def vllm_rank(rank: int) -> int:
    """Return the smallest of vLLM's slot sizes that holds an adapter of this rank."""
    return next(ceiling for ceiling in (8, 16, 32, 64, 128, 256) if rank <= ceiling)


def plan_serving(
    entry: CatalogEntry,
    model: Dimensions,
    capacity: Capacity,
    engine: Literal["embedded", "vllm"],
    max_adapters: int,
    max_rank: int = MAX_RANK,
) -> VllmPlan | EmbeddedPlan | None:
    """Return the engine's plan, or raise `DoesNotFitError`.

    vLLM on a CPU has no plan, because `VLLM_CPU_KVCACHE_SPACE` sets its size.
    """
    if engine == "embedded":
        return plan_embedded(entry, model, capacity, max_adapters, max_rank)
    return plan_vllm(entry, model, capacity, max_adapters, max_rank) if entry.hardware.device == "cuda" else None


def plan_vllm(
    entry: CatalogEntry, model: Dimensions, capacity: Capacity, max_adapters: int, max_rank: int = MAX_RANK
) -> VllmPlan:
    """Plan a vLLM that takes all its memory. Whatever the weights and the adapter slots leave becomes KV cache."""
    for least_bytes, batch in _LARGER_BATCHES.items():
        if capacity.bytes >= least_bytes:
            with suppress(DoesNotFitError):  # a model that nearly fills the GPU has room only for smaller batches
                return _plan_vllm(entry, model, capacity, max_adapters, max_rank, batch)
    return _plan_vllm(entry, model, capacity, max_adapters, max_rank, _SMALLEST_BATCH)


def _plan_vllm(
    entry: CatalogEntry, model: Dimensions, capacity: Capacity, max_adapters: int, max_rank: int, batch: tuple[int, int]
) -> VllmPlan:
    footprints = Footprints(model, entry.hardware)
    gpus = capacity.gpus
    sequences, batched_tokens = batch
    if max_adapters:  # a shared pool has an eighth more, in reserve
        sequences += sequences // 8
    fixed_bytes = footprints.vllm(sequences, batched_tokens, gpus, entry.served.quantisation)
    token_bytes = footprints.cache_bytes_per_token // min(gpus, model.key_heads)
    slot_bytes = footprints.vllm_slot(vllm_rank(max_rank))
    max_slots = min(ADAPTERS_IN_A_BATCH, max_adapters)
    slots, context = _divide_memory(
        entry,
        model,
        capacity,
        fixed_bytes + VLLM_SPARE_STATES * footprints.vllm_state_tokens * token_bytes,
        slot_bytes,
        max_slots,
        int(token_bytes * VLLM_CACHE_MARGIN),
        entry.context_length,
    )
    usable_bytes = usable(capacity.bytes, "cuda")
    cache_bytes = usable_bytes - fixed_bytes - slots * slot_bytes
    sequences = footprints.vllm_sequences(cache_bytes // token_bytes, sequences)
    return VllmPlan(
        bytes=usable_bytes,
        card_bytes=capacity.card_bytes or capacity.bytes,
        context_length=context,
        cache_tokens=cache_bytes // token_bytes,
        cache_bytes=cache_bytes,
        adapter_slots=slots,
        sequences=sequences,
        batched_tokens=batched_tokens,
        reserved_sequences=max(1, sequences // 9) if max_adapters else 0,
    )


def plan_embedded(
    entry: CatalogEntry, model: Dimensions, capacity: Capacity, max_adapters: int, max_rank: int = MAX_RANK
) -> EmbeddedPlan:
    """Plan the embedded engine, which keeps every loaded adapter on the device and uses only one GPU."""
    hardware = entry.hardware
    footprints = Footprints(model, hardware)
    if not max_adapters:  # a deployment reads no adapter, so a raised rank costs it nothing
        max_rank = MAX_RANK
    fixed_bytes = footprints.embedded_engine(0, 0, max_rank, entry.context_length)
    token_bytes = footprints.cache_bytes_per_token * 3 // 2  # with room to grow, and the prefix cache
    adapters, context = _divide_memory(
        entry,
        model,
        capacity,
        fixed_bytes,
        footprints.adapter(max_rank),
        max_adapters,
        token_bytes,
        hardware.sampling_tokens,
    )
    cache_tokens = largest_that_fits(
        lambda tokens: footprints.embedded_engine(tokens, adapters, max_rank, entry.context_length),
        usable(capacity.bytes, hardware.device),
        hardware.sampling_tokens,
    )
    return EmbeddedPlan(context, cache_tokens, adapters)


def check_merge(entry: CatalogEntry, model: Dimensions, capacity: Capacity, rank: int) -> None:
    """Raise `DoesNotFitError` unless an adapter of this rank can be merged into the model."""
    footprints = Footprints(model, entry.hardware)
    device = entry.hardware.device
    needed = footprints.merging(rank)
    if needed > usable(capacity.bytes, device):
        parts = {"weights": footprints.weights, "the adapter and one layer in float32": needed - footprints.weights}
        advice = ["keep the adapter on the shared pool"]
        raise refusal(f"Merging into {entry.id}", parts, capacity, device, advice, "model")


def _divide_memory(
    entry: CatalogEntry,
    model: Dimensions,
    capacity: Capacity,
    fixed_bytes: int,
    adapter_bytes: int,
    max_adapters: int,
    token_bytes: int,
    cache_tokens: int,
) -> tuple[int, int]:
    """Return how many adapters fit and the longest context that fits, or raise `DoesNotFitError`.

    The engine itself takes `fixed_bytes`. The remainder is divided between up to `max_adapters` adapters and a KV cache
    of up to `cache_tokens` tokens.
    """
    hardware = entry.hardware
    room = usable(capacity.bytes, hardware.device) - fixed_bytes
    for_adapters = max(room - cache_tokens * token_bytes, room * ADAPTERS_SHARE)
    adapters = min(max_adapters, max(1, int(for_adapters // adapter_bytes)))
    tokens_that_fit = (room - adapters * adapter_bytes) // token_bytes
    min_context = max(min(MIN_CONTEXT, entry.context_length), model.least_context(entry.context_length))
    if tokens_that_fit < min_context:
        parts = {
            "the weights and the engine": fixed_bytes,
            f"a context of {min_context:,} tokens": min_context * token_bytes,
        }
        if max_adapters:
            parts["one adapter"] = adapter_bytes
        what = f"Serving {entry.id} in {hardware.dtype}"
        raise refusal(what, parts, capacity, hardware.device, ["choose a smaller model"], "model")
    if tokens_that_fit >= entry.context_length:
        return adapters, entry.context_length
    return adapters, max(min_context, tokens_that_fit // CONTEXT_STEP * CONTEXT_STEP)
