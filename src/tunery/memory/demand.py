"""What a training job asks for, and how much memory each part of its work needs."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from tunery.memory.budget import Capacity
from tunery.memory.dimensions import Dimensions
from tunery.memory.footprints import (
    COLLECTIVE_BYTES,
    MAX_ANSWER_TOKENS_IN_A_LONG_PASS,
    Footprints,
    usable,
)
from tunery.memory.serving import VLLM_SPARE_STATES
from tunery.schemas.attempts import SoleJob
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.models import CatalogEntry, HardwareProfile

Method = Literal["reinforcement", "supervised", "external"]

# With a smaller KV cache, vLLM samples so few rollouts at once that sampling in the job's own process is better.
MIN_VLLM_CACHE_TOKENS = 16_384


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


def learner_room(capacity: Capacity, device: str) -> int:
    """Return how much memory one of the learner's ranks can fill with tensors."""
    return usable(capacity.bytes, device) - (COLLECTIVE_BYTES[device] if capacity.pool.count > 1 else 0)
