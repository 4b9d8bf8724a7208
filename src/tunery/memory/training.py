"""Sizes a job's passes, its sampler's batches and its vLLM to the memory that it gets."""

from dataclasses import dataclass, replace
from typing import Literal

from tunery.memory.budget import Capacity, DoesNotFitError, most, refusal
from tunery.memory.dimensions import Dimensions
from tunery.memory.footprints import MAX_ANSWER_TOKENS_IN_A_LONG_PASS, PROCESS_BYTES, Footprints, usable
from tunery.memory.serving import VllmPlan, vllm_rank
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.models import CatalogEntry, HardwareProfile

Method = Literal["reinforcement", "supervised", "external"]

# With a smaller cache, a job's vLLM answers so few rows at once that the job's own sampler is the better use of memory.
MIN_VLLM_CACHE_TOKENS = 16_384
# A pass is shortened to avoid recomputing its activations, down to this share of the profile's length.
SHORTEST_PASS_SHARE = 0.5
# Sizes that only add speed fill no more than this share of their room, since the arithmetic is good to about 15%.
COMFORT = 0.85
VLLM_SEQUENCES = 128
VLLM_BATCHED_TOKENS = 2048


@dataclass(frozen=True)
class TrainingPlan:
    hardware: HardwareProfile  # with the sizes that fit
    context_length: int  # the most tokens that one sequence may have
    vllm: VllmPlan | None  # None if the job samples by itself, or not at all
    peak_bytes: int  # of the tensors, at most


@dataclass(frozen=True)
class TrainingDemand:
    """What a job asks for.

    `longest_prompt` counts a supervised job's whole conversation. It is 0 before the rows are read.
    An `open_ended` job's sequences can grow to the model's context, as episodes and a trainer's do.
    """

    entry: CatalogEntry
    model: Dimensions
    settings: Hyperparameters
    method: Method
    longest_prompt: int = 0
    open_ended: bool = False

    @property
    def longest_answer(self) -> int:
        return 0 if self.method == "supervised" else self.settings.max_completion_tokens

    @property
    def longest(self) -> int:
        """The tokens in the longest sequence that the job is known to have."""
        return max(1, self.longest_prompt + self.longest_answer)


def plan_training(demand: TrainingDemand, capacity: Capacity, with_vllm: bool = False) -> TrainingPlan:
    """Return the plan, or raise `DoesNotFitError`. An open-ended job gets the longest context that fits."""
    job = _Job(demand)
    profile = demand.entry.hardware
    room = usable(capacity.bytes, profile.device) - job.resident
    fitting = most(job.one_sequence, room, max(demand.longest, demand.entry.context_length))
    if fitting < demand.longest:
        raise _refusal(job, capacity, fitting)
    longest = fitting if demand.open_ended else demand.longest

    vllm = None
    if with_vllm and demand.method == "reinforcement" and profile.device == "cuda":
        vllm = _plan_vllm(job, capacity, room, longest)
    learner_room = int(COMFORT * (room - (vllm.bytes + PROCESS_BYTES["cuda"] if vllm else 0)))

    ceiling = job.largest_useful_pass(longest)
    largest_pass = max(longest, most(lambda tokens: job.learning(tokens, recomputes=True), learner_room, ceiling))
    plain_pass = most(lambda tokens: job.learning(tokens, recomputes=False), learner_room, largest_pass)
    pass_tokens = min(profile.training_tokens, largest_pass)
    if plain_pass >= SHORTEST_PASS_SHARE * pass_tokens:
        pass_tokens = min(pass_tokens, plain_pass)
    peak = max(job.learning(plain_pass, recomputes=False), job.learning(largest_pass, recomputes=True))

    # The job's own sampler is sized as if there were no vLLM, since it takes over when vLLM does not start.
    sampling_tokens = profile.sampling_tokens
    if demand.method == "reinforcement":
        fits = most(
            lambda tokens: job.sampling(tokens, max(longest, pass_tokens)), int(COMFORT * room), profile.sampling_tokens
        )
        sampling_tokens = max(fits, longest)
        peak = peak if vllm else max(peak, job.sampling(sampling_tokens, max(longest, pass_tokens)))
    sizes = {
        "training_tokens": pass_tokens,
        "largest_pass": largest_pass,
        "activation_checkpointing": plain_pass < largest_pass,
        "recompute_above": plain_pass,
        "sampling_tokens": sampling_tokens,
    }
    context = min(demand.entry.context_length, fitting)
    return TrainingPlan(
        profile.model_copy(update=sizes), context, vllm, job.resident + peak + (vllm.bytes if vllm else 0)
    )


class _Job:
    """A job's footprints, each for the worst that its settings allow."""

    def __init__(self, demand: TrainingDemand) -> None:
        self.demand = demand
        self.footprints = footprints = Footprints(demand.model, demand.entry.hardware)
        settings = demand.settings
        self.weights = footprints.weights + (footprints.sampler_weights if demand.method == "reinforcement" else 0)
        self.adapter = footprints.adapter_in_training(settings.lora_rank, with_reference=bool(settings.kl_coef))
        self.resident = self.weights + self.adapter

    def learning(self, tokens: int, recomputes: bool) -> int:
        return self.footprints.learning(
            tokens, self._branched(tokens), tokens, self.demand.settings.lora_rank, recomputes
        )

    def sampling(self, cache_tokens: int, prefill_tokens: int) -> int:
        rows = max(1, cache_tokens // (self.demand.settings.max_completion_tokens + 1))
        prefill_tokens = min(prefill_tokens, cache_tokens)
        return self.footprints.sampling(cache_tokens, rows, prefill_tokens, self._branched(prefill_tokens))

    def one_sequence(self, tokens: int) -> int:
        """The least that the job can work in, if its longest sequence has so many tokens."""
        learning = self.learning(tokens, recomputes=True)
        return max(learning, self.sampling(tokens, tokens)) if self.demand.method == "reinforcement" else learning

    def largest_useful_pass(self, longest: int) -> int:
        return max(self.demand.entry.hardware.training_tokens, longest + MAX_ANSWER_TOKENS_IN_A_LONG_PASS)

    def _branched(self, tokens: int) -> int:
        """A pass longer than the profile's is one sequence, or one long prompt with a bounded number of answers."""
        usual = self.demand.entry.hardware.training_tokens
        return min(tokens, max(usual, MAX_ANSWER_TOKENS_IN_A_LONG_PASS))


def _plan_vllm(job: _Job, capacity: Capacity, room: int, longest: int) -> VllmPlan | None:
    """vLLM gets a cache for a whole step if there is room. The learner keeps enough for passes of the usual length."""
    footprints, settings, entry = job.footprints, job.demand.settings, job.demand.entry
    # A power of two, so that jobs of about the same length share what vLLM has compiled.
    context = min(entry.context_length, max(256, 1 << (longest - 1).bit_length()))
    rank = vllm_rank(settings.lora_rank)
    fixed = footprints.vllm(VLLM_SEQUENCES, VLLM_BATCHED_TOKENS) + footprints.vllm_slot(rank)

    def cache_beside(pass_tokens: int) -> int:
        learner = int(job.learning(pass_tokens, recomputes=True) / COMFORT) + 1
        return (room - learner - fixed - PROCESS_BYTES["cuda"]) // footprints.cache_token

    least = max(context * 5 // 4, MIN_VLLM_CACHE_TOKENS)  # vLLM will not start without room for one whole context
    if cache_beside(max(longest, entry.hardware.training_tokens)) < least:
        return None
    step = min(VLLM_SEQUENCES, settings.batch_size * settings.group_size) * longest
    cache_tokens = max(least, min(max(step, 2 * least), cache_beside(job.largest_useful_pass(longest))))
    return VllmPlan(
        bytes=fixed + cache_tokens * footprints.cache_token,
        card_bytes=capacity.card_bytes or capacity.bytes,
        context_length=context,
        cache_tokens=cache_tokens,
        cache_bytes=cache_tokens * footprints.cache_token,
        adapter_slots=1,
        sequences=VLLM_SEQUENCES,
        batched_tokens=VLLM_BATCHED_TOKENS,
    )


def _refusal(job: _Job, capacity: Capacity, fitting: int) -> DoesNotFitError:
    """Each remedy that it names is enough by itself."""
    demand, settings = job.demand, job.demand.settings
    device = demand.entry.hardware.device
    advice, param = [], "model"
    answer = demand.longest_answer
    if answer and fitting > demand.longest_prompt:
        advice.append(f"lower max_completion_tokens to {fitting - demand.longest_prompt:,}")
        param = "max_completion_tokens"
    if demand.longest_prompt and fitting > answer:
        advice.append(f"keep {'prompts' if answer else 'conversations'} within {fitting - answer:,} tokens")

    def needed(rank: int) -> int:
        lower = _Job(replace(demand, settings=settings.model_copy(update={"lora_rank": rank})))
        return lower.resident + lower.one_sequence(demand.longest)

    if rank := most(needed, usable(capacity.bytes, device), settings.lora_rank):
        advice.append(f"lower lora_rank to {rank}")
    parts = {
        "weights": job.weights,
        f"an adapter of rank {settings.lora_rank} and its optimiser": job.adapter,
        f"a sequence of {demand.longest:,} tokens": job.one_sequence(demand.longest),
    }
    return refusal(f"Training {demand.entry.id}", parts, capacity, device, [*advice, "choose a smaller model"], param)
