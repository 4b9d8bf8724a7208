"""What the learner is given, and what it reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tunery.schemas import pool_operations as wire


class Trainable(Protocol):
    """An adapter in training: a `LoraState` in this process, or the client of one on a training pool."""

    def forward(self, request: wire.Forward) -> wire.Scored: ...

    def forward_backward(self, request: wire.ForwardBackward) -> wire.Scored: ...

    def optim_step(self, request: wire.OptimStep) -> wire.Stepped: ...


@dataclass(frozen=True)
class MaskedTokens:
    """A sequence of tokens, with a mask that says which of them to train on. Each list has one entry for each token."""

    token_ids: list[int]
    sampled: list[bool]  # true for the model's own tokens, which are trained on; never true for the first token
    # What the sampled tokens were held to. Their logprobs are then over the tokens that it allowed at each position.
    schema: wire.JsonSchema | None = field(default=None, kw_only=True)


def count_sampled(sequences: Sequence[MaskedTokens]) -> int:
    """Return how many tokens of the sequences are trained on."""
    return sum(sum(sequence.sampled) for sequence in sequences)


@dataclass(frozen=True)
class Rollout(MaskedTokens):
    """A prompt and its answer, or an episode of several turns, exactly as it was sampled."""

    logprobs: list[float]  # under the policy that sampled them, after temperature; 0 for tokens that were not sampled
    policy_version: int  # how many steps the adapter had taken when it sampled this rollout
    score: float | None  # None leaves the rollout out of its group
    truncated: bool = False
    # An episode takes several rollouts if a turn's prompt does not extend the turn before. Each rollout after the first
    # has this set, and shares the first rollout's advantage.
    continues_episode: bool = False


# Rollouts that are compared with each other: answers to one prompt, or episodes of one task.
Group = Sequence[Rollout]


@dataclass(frozen=True)
class StepReport:
    """What one step of reinforcement learning did."""

    updated: bool  # whether the weights changed
    loss: float
    gradient_norm: float
    groups_without_signal: int  # groups whose rollouts all scored the same
    trained_tokens: int
    # These are means over the tokens that were learned from.
    kl: float | None = None
    clipped_share: float | None = None
    sampler_mismatch: float | None = None  # the gap between the sampler's logprobs and the learner's
    stale_mismatch: float | None = None  # that gap for stale rollouts, if they are weighted by it
