"""How to sample tokens, and what is known of a sampled one. This needs no torch, so a job's runner can use it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tunery.schemas.models import MAX_SAMPLED_ROWS

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class SamplingParams:
    """The sampling parameters of one request."""

    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    top_logprobs: int = 0
    top_k: int = 0  # how many of the likeliest tokens may be drawn, or 0 for all


@dataclass(frozen=True)
class RowParams:
    """What one row of a batch has in place of the batch's `SamplingParams`."""

    max_tokens: int
    seed: int | None = None  # with this, the row draws the same numbers in any batch


@dataclass(frozen=True)
class Token:
    """One sampled token of one row."""

    row: int
    id: int
    logprob: float  # before temperature and penalties, as the API reports it
    sampled_logprob: float  # after temperature, as training needs it
    top: list[tuple[int, float]]  # the ids and logprobs of the likeliest tokens
    finish_reason: FinishReason | None


def offset_seed(sampling: SamplingParams, offset: int) -> SamplingParams:
    """Return the same settings with `offset` added to the seed, if there is one, so that each batch draws afresh."""
    return sampling if sampling.seed is None else replace(sampling, seed=sampling.seed + offset)


def batch_rows(prompts: Sequence[list[int]], sampling: SamplingParams, cache_tokens: int) -> int:
    """Return how many answers to these prompts make a batch of rollouts, whose KV cache holds `cache_tokens`."""
    longest = max(map(len, prompts)) + sampling.max_tokens
    return max(1, min(MAX_SAMPLED_ROWS, cache_tokens // longest))
