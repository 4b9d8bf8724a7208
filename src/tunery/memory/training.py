"""Fits a training job to its memory: the length of its passes, its sampling batches, and whether it gets a vLLM.

A pass is one forward and backward pass. A reinforcement job also samples rollouts, either in its own process or with a
vLLM that it starts on the same GPU. The profile is the model's `HardwareProfile`, which has the usual sizes. A plan
adjusts those sizes to fit. With several GPUs, `layouts.py` divides them, and the sizes are those of each GPU.

This is the plan of a replica that the job has to itself, and so the one that decides whether the job is refused.
"""

from dataclasses import dataclass, field, replace
from functools import partial

from tunery.memory.budget import Capacity, DoesNotFitError, largest_that_fits
from tunery.memory.demand import JobFootprints, TrainingDemand, learner_room
from tunery.memory.footprints import (
    PROCESS_BYTES,
    Footprints,
)
from tunery.memory.layouts import Fits, choose_layout
from tunery.memory.remedies import job_refusal
from tunery.memory.samplers import plan_samplers
from tunery.memory.serving import VllmPlan, vllm_rank
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.models import CatalogEntry, HardwareProfile
from tunery.schemas.pool_layouts import PoolLayout

# A pass is shortened to avoid recomputing its activations, down to this share of the profile's length.
SHORTEST_PASS_SHARE = 0.5
# Passes and sampling batches grow for speed only to this share of the memory that is left for them, since the formulas
# are accurate to about 15%.
SAFETY_SHARE = 0.85
VLLM_SEQUENCES = 128
VLLM_BATCHED_TOKENS = 2048


@dataclass(frozen=True)
class TrainingPlan:
    """The sizes with which a job fits in its memory."""

    hardware: HardwareProfile  # with the sizes that fit
    context_length: int  # the most tokens that one sequence may have
    vllm: VllmPlan | None  # None if the job samples in its own process, or not at all
    peak_bytes: int  # the most that the job's tensors will take, on one of the learner's GPUs
    layout: PoolLayout = field(default_factory=PoolLayout, kw_only=True)


def plan_training(demand: TrainingDemand, capacity: Capacity, with_vllm: bool = False) -> TrainingPlan:
    """Return the plan, or raise `DoesNotFitError`. An open-ended job gets the longest context that fits."""
    with_vllm = with_vllm and demand.method == "reinforcement" and not demand.hardware.quantises
    if capacity.pool.count == 1:
        return _plan_one_gpu(demand, capacity, with_vllm)
    capacity = capacity.of_one_rank(demand.hardware.device)
    entry = demand.entry
    settings = demand.settings
    wanted = entry.context_length if demand.open_ended else min(demand.longest, entry.context_length)

    def learner_tokens(shards: int) -> int:
        try:
            return min(wanted, _plan_one_gpu(replace(demand, shards=shards), capacity, False).context_length)
        except DoesNotFitError:
            return 0

    samplers = {}
    if with_vllm:
        contexts = range(min(demand.longest, wanted), _vllm_context(entry, wanted) + 1)
        footprints = Footprints(demand.model, demand.hardware)
        samplers = plan_samplers(entry, footprints, capacity, contexts, _vllm_slots(settings), settings.lora_rank)
    layout = choose_layout(capacity.pool, Fits(learner_tokens, samplers, may_shard=not demand.hardware.quantises))
    beside_learner = with_vllm and not layout.sampler_replicas
    plan = _plan_one_gpu(replace(demand, shards=layout.ranks_per_copy), capacity, beside_learner)
    if layout.sampler_replicas and (vllm := samplers[layout.tensor_parallel]):
        context = min(plan.context_length, vllm.context_length) if demand.open_ended else plan.context_length
        plan = replace(plan, vllm=vllm, context_length=context)
    return replace(plan, layout=layout)


def _plan_one_gpu(demand: TrainingDemand, capacity: Capacity, with_vllm: bool) -> TrainingPlan:
    """Plan the job's only GPU, or the first of its learner's. The others hold less."""
    job = JobFootprints(demand)
    profile = demand.hardware
    room = learner_room(capacity, profile.device) - job.resident
    longest_that_fits = largest_that_fits(job.one_sequence, room, max(demand.longest, demand.entry.context_length))
    if longest_that_fits < demand.longest:
        raise job_refusal(job, capacity, longest_that_fits)
    longest = longest_that_fits if demand.open_ended else demand.longest

    vllm = None
    if with_vllm and profile.device == "cuda":
        vllm = _plan_vllm(job, capacity, room, longest)
    vllm_bytes = vllm.bytes + PROCESS_BYTES["cuda"] if vllm else 0
    # The job's own sampler is sized as if there were no vLLM, since it takes over when vLLM does not start.
    sampling_tokens = profile.sampling_tokens
    held_bytes = 0
    if demand.runs_ahead:
        beside_a_pass = int(SAFETY_SHARE * room) - job.learning(job.largest_useful_pass(longest), recomputes=True)
        sampling_tokens = max(longest, largest_that_fits(job.held_cache, beside_a_pass, sampling_tokens))
        held_bytes = job.held_cache(sampling_tokens)
    hardware, peak = size_passes(job, longest, int(SAFETY_SHARE * (room - max(vllm_bytes, held_bytes))))
    if demand.method == "reinforcement":
        sampling_peak = partial(job.sampling, prefill_tokens=max(longest, hardware.training_tokens))
        sampling_tokens = max(longest, largest_that_fits(sampling_peak, int(SAFETY_SHARE * room), sampling_tokens))
        if not vllm:
            peak = max(peak + held_bytes, sampling_peak(sampling_tokens))
    return TrainingPlan(
        hardware=hardware.model_copy(update={"sampling_tokens": sampling_tokens}),
        context_length=min(demand.entry.context_length, longest_that_fits),
        vllm=vllm,
        peak_bytes=job.resident + peak + (vllm.bytes if vllm else 0),
    )


def size_passes(job: JobFootprints, longest: int, room: int) -> tuple[HardwareProfile, int]:
    """Return the profile with passes that fit in `room` bytes, and their peak. A pass always takes `longest` tokens."""
    profile = job.demand.hardware
    # Find the largest pass that fits with activation checkpointing, and the largest that fits without (`plain_pass`).
    ceiling = job.largest_useful_pass(longest)
    largest_pass = max(longest, largest_that_fits(partial(job.learning, recomputes=True), room, ceiling))
    plain_pass = largest_that_fits(partial(job.learning, recomputes=False), room, largest_pass)
    pass_tokens = min(profile.training_tokens, largest_pass)
    if plain_pass >= SHORTEST_PASS_SHARE * pass_tokens:
        pass_tokens = min(pass_tokens, plain_pass)
    sizes = {
        "training_tokens": pass_tokens,
        "largest_pass": largest_pass,
        "activation_checkpointing": plain_pass < largest_pass,
        "recompute_above": plain_pass,
    }
    peak = max(job.learning(plain_pass, recomputes=False), job.learning(largest_pass, recomputes=True))
    return profile.model_copy(update=sizes), peak


def _plan_vllm(job: JobFootprints, capacity: Capacity, room: int, longest: int) -> VllmPlan | None:
    """Plan a vLLM on the job's GPU, or return None if it would leave too little for passes of the usual length.

    Where there is room, its KV cache holds all the rollouts that are sampled at once.
    """
    footprints = job.footprints
    settings = job.demand.settings
    entry = job.demand.entry
    context = _vllm_context(entry, longest)
    rank = vllm_rank(settings.lora_rank)
    fixed = footprints.vllm(VLLM_SEQUENCES, VLLM_BATCHED_TOKENS, quantisation=entry.quantisation)
    fixed += _vllm_slots(settings) * footprints.vllm_slot(rank)

    def cache_tokens_left(pass_tokens: int) -> int:
        learner_bytes = int(job.learning(pass_tokens, recomputes=True) / SAFETY_SHARE) + 1
        return (room - learner_bytes - fixed - PROCESS_BYTES["cuda"]) // footprints.cache_bytes_per_token

    min_cache_tokens = job.least_vllm_cache_tokens(context)
    if cache_tokens_left(max(longest, entry.hardware.training_tokens)) < min_cache_tokens:
        return None
    sequence_tokens = longest + 2 * footprints.vllm_state_tokens  # vLLM holds a sequence's previous state too
    rollouts = settings.batch_size * settings.group_size * (1 + settings.max_staleness)
    step_tokens = min(VLLM_SEQUENCES, rollouts) * sequence_tokens
    useful_tokens = max(step_tokens, 2 * min_cache_tokens)
    cache_tokens = max(min_cache_tokens, min(useful_tokens, cache_tokens_left(job.largest_useful_pass(longest))))
    return VllmPlan(
        bytes=fixed + cache_tokens * footprints.cache_bytes_per_token,
        card_bytes=capacity.card_bytes or capacity.bytes,
        context_length=context,
        cache_tokens=cache_tokens,
        cache_bytes=cache_tokens * footprints.cache_bytes_per_token,
        adapter_slots=_vllm_slots(settings),
        sequences=footprints.vllm_sequences(cache_tokens, VLLM_SEQUENCES),
        batched_tokens=VLLM_BATCHED_TOKENS,
    )


def _vllm_context(entry: CatalogEntry, longest: int) -> int:
    """Round a length up to a power of two, so that jobs of about the same length share what vLLM has compiled."""
    return min(entry.context_length, max(256, 1 << (longest - 1).bit_length()))


def _vllm_slots(settings: Hyperparameters) -> int:
    """Return how many versions of a job's adapter vLLM may be sampling from at once."""
    return 1 + settings.max_staleness
