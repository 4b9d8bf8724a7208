"""The vocabulary of the learner seam."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tunery.schemas.attempts import EventReport


@dataclass(frozen=True)
class Masked:
    """Tokens, and which of them are the model's own. The lists have one entry for each token."""

    token_ids: list[int]
    sampled: list[bool]  # only these tokens are trained on; the first token is never one of them


@dataclass(frozen=True)
class Rollout(Masked):
    """One episode, exactly as it was sampled."""

    logprobs: list[float]  # under the policy that sampled them, after temperature; 0 for the others
    policy_version: int
    score: float | None  # None leaves the rollout out of its group
    truncated: bool = False
    sequel: bool = False  # a further sequence of the episode before it in its group, whose advantage it shares


# Rollouts that are compared with each other: answers to one prompt, or episodes of one task.
Group = Sequence[Rollout]


@dataclass(frozen=True)
class StepReport:
    updated: bool
    loss: float
    gradient_norm: float
    groups_without_signal: int
    trained_tokens: int
    # Means over the tokens that were learned from.
    kl: float | None = None
    clipped_share: float | None = None
    sampler_mismatch: float | None = None


@dataclass(frozen=True)
class Outcome:
    """What a training step or a validation has to report."""

    summary: str
    data: dict[str, Any]  # for the step's `metrics` event
    metrics: dict[str, float]  # for its checkpoint
    events: list[EventReport] = field(default_factory=list)
    tokens: int = 0


class StepDroppedError(Exception):
    """The runner must stop without this step: its machine is being taken back, or a trainer was sent none."""
