"""Fits a training job to its memory: the length of its passes, its sampling batches, and whether it gets a vLLM.

A pass is one forward and backward pass. A reinforcement job also samples rollouts, either in its own process or with a
vLLM that it starts on the same GPU. The profile is the model's `HardwareProfile`, which has the usual sizes. A plan
adjusts those sizes to fit. With several GPUs, `layouts.py` divides them, and the sizes are those of each GPU.

This is the plan of a replica that the job has to itself, and so the one that decides whether the job is refused.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, Self

from tunery.memory.budget import Capacity, DoesNotFitError, largest_that_fits, refusal
from tunery.memory.dimensions import Dimensions
from tunery.memory.footprints import (
    COLLECTIVE_BYTES,
    MAX_ANSWER_TOKENS_IN_A_LONG_PASS,
    PROCESS_BYTES,
    Footprints,
    usable,
)
from tunery.memory.layouts import Fits, choose_layout
from tunery.memory.samplers import plan_samplers
from tunery.memory.serving import VLLM_SPARE_STATES, VllmPlan, vllm_rank
from tunery.schemas.attempts import SoleJob
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.models import CatalogEntry, HardwareProfile
from tunery.schemas.pool_layouts import PoolLayout

Method = Literal["reinforcement", "supervised", "external"]

# A refusal's remedies leave room for a prompt of this length, until the dataset's own have been measured.
ASSUMED_PROMPT_TOKENS = 512
# With a smaller KV cache, vLLM samples so few rollouts at once that sampling in the job's own process is better.
MIN_VLLM_CACHE_TOKENS = 16_384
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


@dataclass(frozen=True)
class TrainingDemand:
    """What a job asks for.

    For a supervised job, `longest_prompt` counts the whole conversation. It is 0 before the dataset has been read. A
    job is `open_ended` if its sequences can grow to the model's full context, as in multi-turn episodes or when an
    external trainer sends them. A job with a `warm_start` continues an adapter, so it cannot choose its rank.
    """

    entry: CatalogEntry
    model: Dimensions
    settings: Hyperparameters
    method: Method
    longest_prompt: int = 0
    open_ended: bool = False
    warm_start: bool = False
    shards: int = 1  # how many of the learner's ranks share a copy of the model

    @classmethod
    def of(cls, entry: CatalogEntry, model: Dimensions, job: SoleJob) -> Self:
        open_ended = job.open_ended or not job.longest_prompt  # an earlier release may not have measured it
        return cls(entry, model, job.hyperparameters, job.method, job.longest_prompt or 0, open_ended, job.warm_start)

    @property
    def hardware(self) -> HardwareProfile:
        return self.entry.hardware.with_base_bits(self.settings.base_bits)

    @property
    def runs_ahead(self) -> bool:
        """Whether it samples while it learns, so that its own sampler's KV cache is held during a pass."""
        return self.method == "reinforcement" and self.settings.max_staleness > 0

    @property
    def longest_answer(self) -> int:
        return 0 if self.method == "supervised" else self.settings.max_completion_tokens

    @property
    def longest(self) -> int:
        """The tokens in the longest sequence that the job is known to have."""
        return max(1, self.longest_prompt + self.longest_answer)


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


def learner_room(capacity: Capacity, device: str) -> int:
    """Return how much memory one of the learner's ranks can fill with tensors."""
    return usable(capacity.bytes, device) - (COLLECTIVE_BYTES[device] if capacity.pool.count > 1 else 0)


def _plan_one_gpu(demand: TrainingDemand, capacity: Capacity, with_vllm: bool) -> TrainingPlan:
    """Plan the job's only GPU, or the first of its learner's. The others hold less."""
    job = JobFootprints(demand)
    profile = demand.hardware
    room = learner_room(capacity, profile.device) - job.resident
    longest_that_fits = largest_that_fits(job.one_sequence, room, max(demand.longest, demand.entry.context_length))
    if longest_that_fits < demand.longest:
        raise _refusal(job, capacity, longest_that_fits)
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


class JobFootprints:
    """One job's memory needs in bytes, each for the worst case that the job's settings allow."""

    def __init__(self, demand: TrainingDemand) -> None:
        self.demand = demand
        self._usual_pass = demand.entry.hardware.training_tokens
        # The fast path reads the weights directly, and so cannot run a model whose weights are quantised or sharded.
        is_general = demand.hardware.quantises or demand.shards > 1
        model = replace(demand.model, fast_path=False) if is_general else demand.model
        self.footprints = footprints = Footprints(model, demand.hardware, demand.shards)
        settings = demand.settings
        self.weights = footprints.learner_weights + footprints.expanded_weights
        if demand.method == "reinforcement":
            self.weights += footprints.sampler_weights
        self.adapter = footprints.adapter_in_training(settings.lora_rank, bool(settings.kl_coef), demand.runs_ahead)
        self.resident = self.weights + self.adapter  # held for the whole job

    def learning(self, tokens: int, recomputes: bool) -> int:
        return self.footprints.learning(
            tokens, self._branched(tokens), tokens, self.demand.settings.lora_rank, recomputes
        )

    def sampling(self, cache_tokens: int, prefill_tokens: int) -> int:
        rows = self._rows(cache_tokens)
        prefill_tokens = min(prefill_tokens, cache_tokens)
        return self.footprints.sampling(cache_tokens, rows, prefill_tokens, self._branched(prefill_tokens))

    def held_cache(self, cache_tokens: int) -> int:
        """Return what the job's own sampler holds between one token and the next."""
        return self.footprints.held_cache(cache_tokens, self._rows(cache_tokens))

    def least_vllm_cache_tokens(self, context: int) -> int:
        """Return the smallest KV cache that is worth a vLLM, which will not start without room for a whole context."""
        return max(context * 5 // 4, MIN_VLLM_CACHE_TOKENS) + VLLM_SPARE_STATES * self.footprints.vllm_state_tokens

    def one_sequence(self, tokens: int) -> int:
        """Return the least working memory that the job needs if its longest sequence has `tokens` tokens."""
        learning = self.learning(tokens, recomputes=True)
        if self.demand.runs_ahead:
            learning += self.held_cache(tokens)
        return max(learning, self.sampling(tokens, tokens)) if self.demand.method == "reinforcement" else learning

    def largest_useful_pass(self, longest: int) -> int:
        return max(self._usual_pass, longest + MAX_ANSWER_TOKENS_IN_A_LONG_PASS)

    def _rows(self, cache_tokens: int) -> int:
        return max(1, cache_tokens // (self.demand.settings.max_completion_tokens + 1))

    def _branched(self, tokens: int) -> int:
        """Return the most tokens of a pass that can need an attention mask.

        A pass longer than the profile's is one sequence, or one long prompt with a bounded number of answer tokens.
        """
        return min(tokens, max(self._usual_pass, MAX_ANSWER_TOKENS_IN_A_LONG_PASS))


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


def _refusal(job: JobFootprints, capacity: Capacity, longest_that_fits: int) -> DoesNotFitError:
    """Return the error for a job that does not fit. Each remedy that it names is enough by itself.

    Before the dataset has been read, the remedies leave room for a prompt, or the job would be refused again then.
    """
    demand = job.demand
    measured = demand.longest_prompt > 0
    if not measured:
        room_in_context = demand.entry.context_length - demand.longest_answer
        demand = replace(demand, longest_prompt=min(ASSUMED_PROMPT_TOKENS, room_in_context))
    settings = demand.settings
    device = demand.entry.hardware.device
    advice = []
    param = "model"
    answer = demand.longest_answer
    if answer and longest_that_fits > demand.longest_prompt:
        advice.append(f"lower max_completion_tokens to {longest_that_fits - demand.longest_prompt:,}")
        param = "max_completion_tokens"
    if measured and longest_that_fits > answer:
        advice.append(f"keep {'prompts' if answer else 'conversations'} within {longest_that_fits - answer:,} tokens")

    def bytes_with(**changes: int) -> int:
        shards = 1 if "base_bits" in changes else demand.shards  # quantised weights are never sharded
        smaller_job = JobFootprints(replace(demand, settings=settings.model_copy(update=changes), shards=shards))
        return smaller_job.resident + smaller_job.one_sequence(demand.longest)

    room = learner_room(capacity, device)
    rank = largest_that_fits(lambda rank: bytes_with(lora_rank=rank), room, settings.lora_rank)
    if rank and not demand.warm_start:
        advice.append(f"lower lora_rank to {rank}")
    if bits := next((bits for bits in (8, 4) if bytes_with(base_bits=bits) <= room), None):
        advice.append(f"set base_bits to {bits}")
    assumed = "" if measured else f" (allowing {demand.longest_prompt} for a row)"
    if gpus := _gpus_to_shard_over(demand, capacity):
        advice.append(f"ask the operator to train it on {gpus} GPUs")
    weights = f"weights in {settings.base_bits} bits" if demand.hardware.quantises else "weights"
    parts = {
        f"its share of the {weights}" if demand.shards > 1 else weights: job.weights,
        f"an adapter of rank {settings.lora_rank} and its optimiser": job.adapter,
        f"a sequence of {demand.longest:,} tokens{assumed}": job.one_sequence(demand.longest),
    }
    if capacity.pool.count > 1 and COLLECTIVE_BYTES[device]:
        parts["NCCL"] = COLLECTIVE_BYTES[device]
    return refusal(f"Training {demand.entry.id}", parts, capacity, device, [*advice, "choose a smaller model"], param)


def _gpus_to_shard_over(demand: TrainingDemand, capacity: Capacity) -> int | None:
    """Return how many GPUs like these would have room for a job, if up to 16 would."""
    if demand.hardware.device != "cuda" or demand.hardware.quantises:
        return None
    room = usable(capacity.bytes, "cuda") - COLLECTIVE_BYTES["cuda"]
    for gpus in (2, 4, 8, 16):
        job = JobFootprints(replace(demand, shards=gpus))
        if gpus > capacity.pool.count and job.resident + job.one_sequence(demand.longest) <= room:
            return gpus
    return None
