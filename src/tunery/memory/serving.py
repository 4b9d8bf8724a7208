"""Sizes an engine's context, cache and adapter slots to the memory that it gets, and checks that a merge fits."""

from dataclasses import dataclass
from typing import Literal

from tunery.memory.budget import Capacity, DoesNotFitError, most, refusal
from tunery.memory.dimensions import Dimensions
from tunery.memory.footprints import GIB, Footprints, usable
from tunery.schemas.models import MAX_RANK, CatalogEntry

ADAPTERS_IN_A_BATCH = 8
# A model that has room for no more than this is refused, and not served with a context that few prompts fit.
MIN_CONTEXT = 2048
CONTEXT_STEP = 256
# Where adapters and the cache do not both fit, adapters get this share of what the weights leave.
ADAPTERS_SHARE = 0.25
# vLLM will not start unless one context fits in its cache, which it divides into whole blocks.
VLLM_CACHE_MARGIN = 1.05


@dataclass(frozen=True)
class VllmPlan:
    bytes: int  # on each GPU
    card_bytes: int
    context_length: int
    cache_tokens: int
    cache_bytes: int
    adapter_slots: int  # different adapters in one batch
    sequences: int
    batched_tokens: int

    @property
    def memory_share(self) -> float:
        """vLLM's `--gpu-memory-utilization`, rounded down. It checks at its start that so much is free."""
        return int(1000 * self.bytes / self.card_bytes) / 1000


@dataclass(frozen=True)
class EmbeddedPlan:
    context_length: int
    cache_tokens: int
    loaded_adapters: int


def vllm_rank(rank: int) -> int:
    """Return the smallest of vLLM's slot sizes that holds an adapter of this rank."""
    return next(ceiling for ceiling in (8, 16, 32, MAX_RANK) if rank <= ceiling)


def plan_serving(
    entry: CatalogEntry, model: Dimensions, capacity: Capacity, engine: Literal["embedded", "vllm"], max_adapters: int
) -> VllmPlan | EmbeddedPlan | None:
    """Return the plan, or raise `DoesNotFitError`. On a CPU vLLM has none: `VLLM_CPU_KVCACHE_SPACE` sizes it."""
    if engine == "embedded":
        return plan_embedded(entry, model, capacity, max_adapters)
    return plan_vllm(entry, model, capacity, max_adapters) if entry.hardware.device == "cuda" else None


def plan_vllm(entry: CatalogEntry, model: Dimensions, capacity: Capacity, max_adapters: int) -> VllmPlan:
    """The engine takes all that it is given. What the weights and the slots leave is its KV cache."""
    footprints, gpus = Footprints(model, entry.hardware), capacity.gpus
    sequences = 64 if capacity.bytes < 32 * GIB else 256
    batched_tokens = 2048 if capacity.bytes < 64 * GIB else 8192
    fixed = footprints.vllm(sequences, batched_tokens, gpus)
    token = footprints.cache_token // min(gpus, model.key_heads)
    slot = footprints.vllm_slot(MAX_RANK)
    wanted = min(ADAPTERS_IN_A_BATCH, max_adapters)
    slots, context = _divide(entry, capacity, fixed, slot, wanted, int(token * VLLM_CACHE_MARGIN), entry.context_length)
    whole = usable(capacity.bytes, "cuda")
    return VllmPlan(
        bytes=whole,
        card_bytes=capacity.card_bytes or capacity.bytes,
        context_length=context,
        cache_tokens=(whole - fixed - slots * slot) // token,
        cache_bytes=whole - fixed - slots * slot,
        adapter_slots=slots,
        sequences=sequences,
        batched_tokens=batched_tokens,
    )


def plan_embedded(entry: CatalogEntry, model: Dimensions, capacity: Capacity, max_adapters: int) -> EmbeddedPlan:
    """The embedded engine keeps every loaded adapter on the device, and uses only one GPU."""
    hardware = entry.hardware
    footprints = Footprints(model, hardware)
    fixed = footprints.embedded_engine(0, 0, MAX_RANK, entry.context_length)
    token = footprints.cache_token * 3 // 2  # with its room to grow, and its share of the kept prompts
    adapters, context = _divide(
        entry, capacity, fixed, footprints.adapter(MAX_RANK), max_adapters, token, hardware.sampling_tokens
    )
    cache_tokens = most(
        lambda tokens: footprints.embedded_engine(tokens, adapters, MAX_RANK, entry.context_length),
        usable(capacity.bytes, hardware.device),
        hardware.sampling_tokens,
    )
    return EmbeddedPlan(context, cache_tokens, adapters)


def check_merge(entry: CatalogEntry, model: Dimensions, capacity: Capacity, rank: int) -> None:
    """Raise `DoesNotFitError` unless an adapter of this rank can be merged into the model."""
    footprints, device = Footprints(model, entry.hardware), entry.hardware.device
    if (needed := footprints.merging(rank)) > usable(capacity.bytes, device):
        parts = {"weights": footprints.weights, "the adapter and one layer in float32": needed - footprints.weights}
        advice = ["keep the adapter on the shared pool"]
        raise refusal(f"Merging into {entry.id}", parts, capacity, device, advice, "model")


def _divide(
    entry: CatalogEntry, capacity: Capacity, fixed: int, adapter: int, wanted: int, token: int, cache_tokens: int
) -> tuple[int, int]:
    """Divide what the engine itself leaves between `wanted` adapters and a cache of `cache_tokens`.

    `adapter` and `token` are the bytes of one. Return how many adapters fit, and the longest context.
    """
    room = usable(capacity.bytes, entry.hardware.device) - fixed
    for_adapters = max(room - cache_tokens * token, room * ADAPTERS_SHARE)
    adapters = min(wanted, max(1, int(for_adapters // adapter)))
    fitting = (room - adapters * adapter) // token
    shortest = min(MIN_CONTEXT, entry.context_length)
    if fitting < shortest:
        raise _refusal(entry, capacity, fixed, min(wanted, 1) * adapter, shortest, token)
    return adapters, entry.context_length if fitting >= entry.context_length else max(
        shortest, fitting // CONTEXT_STEP * CONTEXT_STEP
    )


def _refusal(
    entry: CatalogEntry, capacity: Capacity, fixed: int, adapter: int, context: int, token: int
) -> DoesNotFitError:
    hardware = entry.hardware
    parts = {"the weights and the engine": fixed, f"a context of {context:,} tokens": context * token}
    parts |= {"one adapter": adapter} if adapter else {}
    what = f"Serving {entry.id} in {hardware.dtype}"
    return refusal(what, parts, capacity, hardware.device, ["choose a smaller model"], "model")
