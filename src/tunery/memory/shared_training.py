"""Fits a training pool's shared replica to its memory, and decides which jobs it has room for.

The replica holds the base model once. Beside it are a budget for the adapters that are in memory, one pass of the
learner at a time, and either the embedded sampler's KV caches or a vLLM. It starts before its jobs are known, so it is
planned for any job within its context. A job that it would serve badly gets a replica of its own, from `training.py`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tunery.memory.budget import Capacity, DoesNotFitError, largest_that_fits, refusal
from tunery.memory.demand import JobFootprints, TrainingDemand, learner_room
from tunery.memory.dimensions import Dimensions
from tunery.memory.footprints import PROCESS_BYTES, THREAD_BYTES, Footprints
from tunery.memory.layouts import Fits, choose_layout
from tunery.memory.samplers import plan_samplers
from tunery.memory.serving import ADAPTERS_IN_A_BATCH, VllmPlan, vllm_rank
from tunery.memory.training import (
    SAFETY_SHARE,
    VLLM_BATCHED_TOKENS,
    VLLM_SEQUENCES,
    TrainingPlan,
    plan_training,
    size_passes,
)
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.models import BaseBits, CatalogEntry

USUAL_RANK = 16
# The context is halved until the replica fits, down to these lengths.
MIN_CONTEXT = 1024
MIN_GOOD_CONTEXT = 4096  # it is cut this far to make room for a vLLM, or for a KV cache of `GOOD_CACHE_TOKENS`
GOOD_CACHE_TOKENS = 32_768
# A KV cache is taken to be full of answers this short. More rows need more logits, and more recurrent states.
ASSUMED_ANSWER_TOKENS = 128
# What the least sizes leave is divided so. The KV cache and the learner's passes get the rest.
ADAPTERS_SHARE = 0.4
SLOTS_SHARE = 0.2
RESERVED_SEQUENCES = VLLM_SEQUENCES // 8  # vLLM runs these too, for tenants that have few
MAX_VLLM_CACHE_TOKENS = 2**19
# A job shares a replica only if it can sample at least this share of the tokens at once that it could alone.
LEAST_CACHE_SHARE = 0.5


@dataclass(frozen=True)
class SharedDemand:
    """What a shared replica is started for: up to `max_adapters` jobs at once, of ranks up to `max_rank`."""

    entry: CatalogEntry
    model: Dimensions
    base_bits: BaseBits
    max_rank: int
    max_adapters: int
    with_vllm: bool = False
    shards: int = 1  # how many of the learner's ranks share a copy of the model


@dataclass(frozen=True)
class AdapterBudget:
    """The memory that a shared replica keeps for its adapters. Those that do not fit at once wait on its disk."""

    bytes: int
    max_rank: int
    max_adapters: int
    footprints: Footprints

    def size_of(self, rank: int, with_reference: bool) -> int:
        return self.footprints.adapter_on_shared_replica(rank, with_reference)

    def takes(self, rank: int, with_reference: bool) -> bool:
        """Return whether the replica takes such an adapter.

        None may take over half of the budget, so that one job's long operation never keeps another's adapter out.
        """
        return rank <= self.max_rank and min(2, self.max_adapters) * self.size_of(rank, with_reference) <= self.bytes


@dataclass(frozen=True)
class SharedPlan(TrainingPlan):
    """The sizes with which a shared replica fits in its memory."""

    adapters: AdapterBudget


def plan_shared(demand: SharedDemand, capacity: Capacity) -> SharedPlan:
    """Return the plan, or raise `DoesNotFitError`. A vLLM counts for more than a long context."""
    if capacity.pool.count == 1:
        return _plan_one_gpu(demand, capacity)
    entry = demand.entry
    hardware = entry.hardware.with_base_bits(demand.base_bits)
    capacity = capacity.of_one_rank(hardware.device)

    def learner_tokens(shards: int) -> int:
        try:
            return _plan_one_gpu(replace(demand, shards=shards, with_vllm=False), capacity).context_length
        except DoesNotFitError:
            return 0

    samplers = {}
    if demand.with_vllm and not hardware.quantises:
        contexts = range(min(MIN_GOOD_CONTEXT, entry.context_length), entry.context_length + 1)
        footprints = Footprints(demand.model, hardware)
        samplers = plan_samplers(entry, footprints, capacity, contexts, ADAPTERS_IN_A_BATCH, demand.max_rank)
    layout = choose_layout(capacity.pool, Fits(learner_tokens, samplers, may_shard=not hardware.quantises))
    beside_learner = demand.with_vllm and not layout.sampler_replicas
    plan = _plan_one_gpu(replace(demand, shards=layout.ranks_per_copy, with_vllm=beside_learner), capacity)
    if layout.sampler_replicas and (vllm := samplers[layout.tensor_parallel]):
        context = min(plan.context_length, vllm.context_length)
        vllm = replace(vllm, context_length=context, reserved_sequences=max(1, vllm.sequences // 9))
        plan = replace(plan, vllm=vllm, context_length=context)
    return replace(plan, layout=layout)


def _plan_one_gpu(demand: SharedDemand, capacity: Capacity) -> SharedPlan:
    """Plan the replica's only GPU, or the first of its learner's. The others hold less."""
    replica = _Replica(demand)
    job = replica.job
    profile = job.demand.hardware
    room = learner_room(capacity, profile.device) - replica.fixed
    least = _choose_least(replica, capacity, room)
    context = least.context

    spare = room - replica.least_adapters - replica.working(least)
    most_adapters = demand.max_adapters * job.footprints.adapter_on_shared_replica(demand.max_rank, with_reference=True)
    adapter_bytes = min(most_adapters, replica.least_adapters + int(ADAPTERS_SHARE * spare))
    room -= adapter_bytes

    # The KV cache comes before passes that keep their activations, since recomputing those costs only a third more.
    learning = job.learning(job.largest_useful_pass(context), recomputes=True)
    vllm = None
    if least.with_vllm:
        vllm = _plan_vllm(replica, capacity, least, room - int(learning / SAFETY_SHARE), int(SLOTS_SHARE * spare))
    # The embedded sampler is sized even beside a vLLM, since it takes over if that does not start.
    safe_room = int(SAFETY_SHARE * room)
    sampling_tokens = largest_that_fits(
        lambda tokens: replica.beside_sampler(learning, tokens, context), safe_room, profile.sampling_tokens
    )
    sampling_tokens = max(least.cache_tokens, sampling_tokens)
    passes_room = safe_room - job.held_cache(sampling_tokens)
    if vllm:
        passes_room = min(passes_room, int(SAFETY_SHARE * (room - vllm.bytes - PROCESS_BYTES["cuda"])))
    hardware, learning = size_passes(job, context, passes_room)
    working = learning + vllm.bytes if vllm else replica.beside_sampler(learning, sampling_tokens, context)
    return SharedPlan(
        hardware=hardware.model_copy(update={"sampling_tokens": sampling_tokens}),
        context_length=context,
        vllm=vllm,
        peak_bytes=replica.fixed + adapter_bytes + working,
        adapters=AdapterBudget(adapter_bytes, demand.max_rank, demand.max_adapters, job.footprints),
    )


def suits(shared: SharedDemand, job: TrainingDemand, capacity: Capacity) -> bool:
    """Return whether a job can do on a shared replica what it could on one of its own, and about as fast."""
    try:
        plan = plan_shared(shared, capacity)
        alone = plan_training(job, capacity, shared.with_vllm)
    except DoesNotFitError:  # if the job cannot fit alone either, its own replica will say what to change
        return False
    settings = job.settings
    longest = alone.context_length if job.open_ended else min(job.longest, alone.context_length)
    if longest > plan.context_length or not plan.adapters.takes(settings.lora_rank, bool(settings.kl_coef)):
        return False
    if job.method != "reinforcement":
        return True
    if bool(alone.vllm) != bool(plan.vllm):
        return bool(plan.vllm)
    step_tokens = settings.batch_size * settings.group_size * longest
    return _cache_tokens(plan) >= LEAST_CACHE_SHARE * min(step_tokens, _cache_tokens(alone))


def _cache_tokens(plan: TrainingPlan) -> int:
    if not plan.vllm:
        return plan.hardware.sampling_tokens
    return plan.vllm.cache_tokens * max(1, plan.layout.sampler_replicas)


class _Least(NamedTuple):
    """The sizes that a replica is promised, before what is left over is divided."""

    context: int
    cache_tokens: int
    with_vllm: bool


class _Replica:
    """A shared replica's memory needs, in bytes."""

    def __init__(self, demand: SharedDemand) -> None:
        self.demand = demand
        settings = Hyperparameters(
            lora_rank=demand.max_rank, base_bits=demand.base_bits, max_completion_tokens=ASSUMED_ANSWER_TOKENS
        )
        largest_job = TrainingDemand(demand.entry, demand.model, settings, "reinforcement", shards=demand.shards)
        self.job = job = JobFootprints(largest_job)
        threads = 2 * demand.max_adapters  # each adapter learns on one, and samples on another
        self.fixed = job.weights + threads * THREAD_BYTES[demand.entry.hardware.device]
        self.least_slots = min(2, demand.max_adapters)
        usual_adapter = job.footprints.adapter_on_shared_replica(min(USUAL_RANK, demand.max_rank), with_reference=True)
        self.least_adapters = self.least_slots * usual_adapter

    @cached_property
    def vllm(self) -> int:
        """What vLLM holds besides its KV cache and its slots."""
        sequences = VLLM_SEQUENCES + RESERVED_SEQUENCES
        return self.job.footprints.vllm(sequences, VLLM_BATCHED_TOKENS, quantisation=self.demand.entry.quantisation)

    @cached_property
    def slot(self) -> int:
        return self.job.footprints.vllm_slot(vllm_rank(self.demand.max_rank))

    def beside_sampler(self, learning: int, cache_tokens: int, context: int) -> int:
        """Return the peak of a pass and the embedded sampler. They take turns, but the KV caches stay meanwhile."""
        prefill_tokens = max(context, self.demand.entry.hardware.training_tokens)
        return max(learning + self.job.held_cache(cache_tokens), self.job.sampling(cache_tokens, prefill_tokens))

    def working(self, least: _Least) -> int:
        """Return what learning and sampling need at these sizes."""
        context, cache_tokens, with_vllm = least
        job = self.job
        embedded = self.beside_sampler(job.learning(context, recomputes=True), cache_tokens, context)
        if not with_vllm:
            return embedded
        learning = job.learning(max(context, self.demand.entry.hardware.training_tokens), recomputes=True)
        cache = max(cache_tokens, job.least_vllm_cache_tokens(context)) * job.footprints.cache_bytes_per_token
        vllm = PROCESS_BYTES["cuda"] + self.vllm + self.least_slots * self.slot + cache
        return max(embedded, int(learning / SAFETY_SHARE) + 1 + vllm)


def _choose_least(replica: _Replica, capacity: Capacity, room: int) -> _Least:
    """Return the best least sizes that fit in `room`, or raise `DoesNotFitError`."""
    demand = replica.demand
    profile = replica.job.demand.hardware
    contexts = [demand.entry.context_length]
    while contexts[-1] // 2 >= MIN_CONTEXT:
        contexts.append(contexts[-1] // 2)
    good = [context for context in contexts if context >= min(MIN_GOOD_CONTEXT, contexts[0])]
    choices = [_Least(context, max(context, GOOD_CACHE_TOKENS), with_vllm=False) for context in good]
    choices += [_Least(context, context, with_vllm=False) for context in contexts]
    if demand.with_vllm and profile.device == "cuda" and not profile.quantises:
        choices = [choice._replace(with_vllm=True) for choice in choices if choice.context in good] + choices
    for choice in choices:
        if replica.least_adapters + replica.working(choice) <= room:
            return choice
    parts = {
        "weights": replica.fixed,
        "adapters and their optimisers": replica.least_adapters,
        f"sequences of {contexts[-1]:,} tokens": replica.working(choices[-1]),
    }
    what = f"Training {demand.entry.id} on a shared replica"
    raise refusal(what, parts, capacity, profile.device, ["use dedicated compute"], "model")


def _plan_vllm(replica: _Replica, capacity: Capacity, least: _Least, room: int, for_more_slots: int) -> VllmPlan:
    """Plan a vLLM of the least size that works, or a larger one where `room` allows."""
    footprints = replica.job.footprints
    token_bytes = footprints.cache_bytes_per_token
    slots = min(ADAPTERS_IN_A_BATCH, replica.demand.max_adapters, replica.least_slots + for_more_slots // replica.slot)
    fixed = replica.vllm + slots * replica.slot
    tokens_that_fit = (room - fixed - PROCESS_BYTES["cuda"]) // token_bytes
    least_tokens = max(least.cache_tokens, replica.job.least_vllm_cache_tokens(least.context))
    cache_tokens = max(least_tokens, min(MAX_VLLM_CACHE_TOKENS, tokens_that_fit))
    sequences = footprints.vllm_sequences(cache_tokens, VLLM_SEQUENCES + RESERVED_SEQUENCES)
    return VllmPlan(
        bytes=fixed + cache_tokens * token_bytes,
        card_bytes=capacity.card_bytes or capacity.bytes,
        context_length=least.context,
        cache_tokens=cache_tokens,
        cache_bytes=cache_tokens * token_bytes,
        adapter_slots=slots,
        sequences=sequences,
        batched_tokens=VLLM_BATCHED_TOKENS,
        reserved_sequences=max(1, sequences // 9),
    )
