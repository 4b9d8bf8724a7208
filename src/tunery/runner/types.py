"""The vocabulary of the learner seam."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Rollout:
    """One episode, exactly as it was sampled. The three lists have one entry for each token."""

    token_ids: list[int]
    sampled: list[bool]  # only these tokens are trained on; the first token is never one of them
    logprobs: list[float]  # under the policy that sampled them, after temperature; 0 for the others
    policy_version: int
    score: float | None  # None leaves the rollout out of its group


# Rollouts that are compared with each other: answers to one prompt, or episodes of one task.
Group = Sequence[Rollout]


@dataclass(frozen=True)
class StepReport:
    updated: bool
    loss: float
    gradient_norm: float
    groups_without_signal: int
    trained_tokens: int
