"""Divides a training pool's GPUs between its learner and its samplers, and explains the choice.

Every possible layout is considered. In order, the choice prefers: samplers with GPUs of their own, long enough
sequences, a large enough KV cache, an even division, longer sequences, and less traffic between GPUs.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from tunery.memory.budget import DoesNotFitError
from tunery.memory.serving import VllmPlan
from tunery.schemas.pool_layouts import PoolGpus, PoolLayout

# A sampler's replica is spread over more GPUs until its KV cache holds this many tokens: 64 answers of usual length.
GOOD_SAMPLER_CACHE_TOKENS = 131_072
# The learner takes GPUs from the samplers only to have room for sequences of up to this length.
GOOD_SEQUENCE_TOKENS = 16_384


@dataclass(frozen=True)
class Fits:
    """What fits on the GPUs, for one model and one job or shared replica."""

    # The longest useful sequence when so many ranks share a copy of the model, or 0 if the learner does not fit.
    learner_tokens: Callable[[int], int]
    # By tensor-parallel size, each sampler that fits. It is empty without vLLM. On a CPU, vLLM has no plan.
    samplers: Mapping[int, VllmPlan | None]
    may_shard: bool = True


def choose_layout(gpus: PoolGpus, fits: Fits) -> PoolLayout:
    """Return the best layout. If the learner fits in none, return the one that leaves it the most memory."""
    layouts = list(_possible_layouts(gpus, fits))
    if not layouts:
        raise DoesNotFitError(
            f"vLLM cannot run this model on the {gpus.for_samplers} GPUs that the operator has set aside for sampling. "
            "Ask the operator to leave the samplers' GPUs and replicas unset.",
            "model",
        )
    learner_tokens = {size: fits.learner_tokens(size) for size in {layout.ranks_per_copy for layout in layouts}}

    def preference(layout: PoolLayout) -> tuple[int, ...]:
        tokens = learner_tokens[layout.ranks_per_copy]
        if not tokens:
            return 0, layout.ranks_per_copy
        vllm = fits.samplers[layout.tensor_parallel] if layout.sampler_replicas else None
        tokens = min(tokens, vllm.context_length) if vllm else tokens
        return (
            1,
            layout.sampler_replicas > 0,
            min(tokens, GOOD_SEQUENCE_TOKENS),
            min(vllm.cache_tokens, GOOD_SAMPLER_CACHE_TOKENS) if vllm else 0,
            -abs(2 * layout.learner_ranks - gpus.count),
            tokens,
            not layout.is_sharded,
            -layout.tensor_parallel,
            # Within a node, more shards cost little and free memory. Between nodes, each one costs more traffic.
            layout.ranks_per_copy if _stays_on_a_node(layout) else -layout.ranks_per_copy,
        )

    best = max(layouts, key=preference)
    return best.model_copy(update={"explanation": _explain(best, gpus, fits)})


def unplanned_layout(gpus: PoolGpus, with_vllm: bool) -> PoolLayout:
    """Return the layout for a replica whose memory is unknown. It has only what the operator has asked for."""
    return choose_layout(gpus, Fits(lambda _: 1, unplanned_samplers(gpus) if with_vllm else {}))


def unplanned_samplers(gpus: PoolGpus) -> dict[int, VllmPlan | None]:
    """Return `Fits.samplers` for a vLLM that has no plan. It gets GPUs of its own only if the operator says so."""
    if not gpus.for_samplers:
        return {}
    return {gpus.for_samplers // (gpus.sampler_replicas or gpus.for_samplers): None}


def _possible_layouts(gpus: PoolGpus, fits: Fits) -> Iterator[PoolLayout]:
    for replicas, tensor_parallel in _possible_samplers(gpus, fits):
        ranks = gpus.count - replicas * tensor_parallel
        sizes = [size for size in range(1, ranks + 1 if fits.may_shard else 2) if ranks % size == 0]
        for size in (sizes[1:] or sizes) if gpus.always_shard else sizes:
            yield PoolLayout(
                nodes=gpus.nodes,
                per_node=gpus.per_node,
                learner_ranks=ranks,
                ranks_per_copy=size,
                sampler_replicas=replicas,
                tensor_parallel=tensor_parallel,
            )


def _possible_samplers(gpus: PoolGpus, fits: Fits) -> Iterator[tuple[int, int]]:
    """Yield each number of replicas that the samplers may have, with the GPUs of each replica."""
    is_set = gpus.for_samplers is not None and bool(fits.samplers)
    if not (is_set and gpus.for_samplers):
        yield 0, 1
    for count in [gpus.for_samplers or 0] if is_set else range(1, gpus.count):
        # The samplers have the last GPUs: some whole nodes, and the end of the node before those.
        on_nodes = [count % gpus.per_node, *[gpus.per_node] * (count // gpus.per_node)]
        for size in fits.samplers if count else []:
            if not any(share % size for share in on_nodes) and gpus.sampler_replicas in (None, count // size):
                yield count // size, size


def _stays_on_a_node(layout: PoolLayout) -> bool:
    """Return whether each copy of the model is within one node."""
    return layout.learner_ranks <= layout.per_node or layout.per_node % layout.ranks_per_copy == 0


def _explain(layout: PoolLayout, gpus: PoolGpus, fits: Fits) -> str:
    nodes = f" on {gpus.nodes} nodes" if gpus.nodes > 1 else ""
    learner = f"The learner has {layout.learner_ranks} of the {gpus.count} GPUs{nodes}"
    if layout.is_sharded:
        if gpus.always_shard:
            reason = "as the operator has asked"
        elif tokens := fits.learner_tokens(1):
            reason = f"since one GPU would have room for sequences of only {tokens:,} tokens"
        else:
            reason = "since it does not fit on one"
        learner += f", and shards the model over {layout.ranks_per_copy} of them with FSDP2, {reason}."
    else:
        learner += ", each with the whole model." if layout.learner_ranks > 1 else "."
    return f"{learner} {_explain_samplers(layout, gpus, fits)}".strip()


def _explain_samplers(layout: PoolLayout, gpus: PoolGpus, fits: Fits) -> str:
    if not layout.sampler_replicas:
        is_short = fits.samplers and gpus.for_samplers != 0
        subject = "That leaves too few for vLLM, so any sampling" if is_short else "Any sampling"
        if layout.is_sharded:
            return f"{subject} gathers the whole model for each token, which is slow."
        return f"{subject} is done on the first of them."
    size = layout.tensor_parallel
    replicas = "one replica" if layout.sampler_replicas == 1 else f"{layout.sampler_replicas} replicas"
    count = layout.sampler_replicas * size
    text = f"vLLM samples on the other {count}, as {replicas}" if count > 1 else "vLLM samples on the other one"
    if size > 1:
        reason = "as the operator has asked" if gpus.sampler_replicas else "to leave enough room for the KV cache"
        text += f" with tensor parallelism over {size} GPUs, {reason}"
    vllm = fits.samplers[size]
    return f"{text}. A replica caches {vllm.cache_tokens:,} tokens." if vllm else f"{text}."
