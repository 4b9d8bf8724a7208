"""What each recipe is, in the terms of TRL's GRPOConfig, and how it turns scores into advantages."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from tunery.learner.types import Group
from tunery.schemas.hyperparameters import Hyperparameters, Recipe

# The clipping ranges are those of each recipe's paper.
RECIPES: dict[Recipe, dict[str, Any]] = {
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
}


def has_signal(scores: Sequence[float | None]) -> bool:
    return len(set(scores) - {None}) > 1


def advantages(scores: Sequence[float], scaled: bool = True) -> list[float]:
    """Each score's distance from its group's mean, if `scaled` in standard deviations, as TRL computes it."""
    if not has_signal(scores):
        return [0.0] * len(scores)
    mean, spread = statistics.fmean(scores), statistics.stdev(scores) + 1e-4 if scaled else 1
    return [(score - mean) / spread for score in scores]


def overlong_penalty(tokens: int, settings: Hyperparameters) -> float:
    """DAPO's: it grows from 0 to 1 over the last `overlong_tokens` that an answer is allowed."""
    over = tokens - (settings.max_completion_tokens - settings.overlong_tokens)
    return min(1, over / settings.overlong_tokens) if settings.overlong_tokens and over > 0 else 0


def group_advantages(group: Group, settings: Hyperparameters, scaled: bool | None = None) -> list[float]:
    """`scaled` overrides the recipe."""
    scores = [(each.score or 0.0) - overlong_penalty(sum(each.sampled), settings) for each in group if not each.sequel]
    found = advantages(scores, RECIPES[settings.recipe].get("scale_rewards") != "none" if scaled is None else scaled)
    return [found[count - 1] for count in itertools.accumulate(int(not each.sequel) for each in group)]
