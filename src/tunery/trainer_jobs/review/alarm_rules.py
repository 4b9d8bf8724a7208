"""When a run looks wrong. Each rule reads the steps' metrics, and returns what to tell the user."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

from pydantic import BaseModel, Field

from tunery.schemas.hyperparameters import Alarm

WINDOW = 5
MAX_VALIDATIONS = 200


class Step(BaseModel, allow_inf_nan=False):
    step: int
    train_mean_reward: float | None = None
    train_max_reward: float | None = None
    train_samples: int = 0
    train_groups: int = 0
    train_grader_errors: int = 0
    train_truncated: int = 0
    groups_without_signal: int = 0
    completion_tokens_mean: float = 0
    same_answer_share: float | None = None
    full_valid_mean_reward: float | None = None
    full_valid_evaluation_score: float | None = None
    valid_evaluation_stderr: float = 0
    valid_same_answer_share: float | None = None


class Validation(BaseModel):
    step: int
    score: float
    stderr: float
    reward: float | None
    train_reward: float | None = Field(description="Over the steps just before.")


class History(BaseModel):
    """What the rules need of a run under one version of its grader. It stays small however long the run is."""

    first: list[Step] = []
    recent: list[Step] = []
    validations: list[Validation] = []
    highest_reward: float | None = None
    raised: list[str] = []

    def add(self, step: Step) -> None:
        """A step that is run again replaces itself and all that came after it."""
        own = [step] if step.train_samples else []
        self.first = [*(each for each in self.first if each.step < step.step), *own][:WINDOW]
        self.recent = [*(each for each in self.recent if each.step < step.step), *own][-2 * WINDOW :]
        self.validations = [each for each in self.validations if each.step < step.step]
        if step.train_max_reward is not None and (
            self.highest_reward is None or step.train_max_reward > self.highest_reward
        ):
            self.highest_reward = step.train_max_reward
        if (score := step.full_valid_evaluation_score) is not None:
            if len(self.validations) >= MAX_VALIDATIONS:
                self.validations.remove(min(self.validations[1:], key=lambda each: each.score))
            self.validations.append(
                Validation(
                    step=step.step,
                    score=score,
                    stderr=step.valid_evaluation_stderr,
                    reward=step.full_valid_mean_reward,
                    train_reward=_reward(self.recent[-3:]),
                )
            )

    @property
    def past_its_start(self) -> bool:
        """Whether the latest steps and the first ones are different steps."""
        return len(self.recent) == 2 * WINDOW


def _reward(steps: Sequence[Step]) -> float | None:
    rewards = [each.train_mean_reward for each in steps if each.train_mean_reward is not None]
    return fmean(rewards) if rewards else None


def _share(steps: Sequence[Step], field: str, of: str = "train_samples") -> float:
    return float(sum(getattr(each, field) for each in steps) / max(1, sum(getattr(each, of) for each in steps)))


def _rose(before: float | None, after: float | None) -> bool:
    return before is not None and after is not None and after - before > 0.05 * max(abs(before), abs(after))


def _reward_hacking(history: History, step: Step, last: bool) -> str | None:
    """The fall must be beyond two standard errors, so a small or noisy validation file does not cry wolf."""
    if step.full_valid_evaluation_score is None:
        return None
    *earlier, now = history.validations
    for then in sorted(earlier, key=lambda each: -each.score):
        if then.score - now.score <= max(2 * math.hypot(then.stderr, now.stderr), 0.1 * abs(then.score)):
            continue
        started = _reward(history.first[:2]) if then.train_reward is None else then.train_reward
        for name, before, after in [("validation", then.reward, now.reward), ("training", started, now.train_reward)]:
            if _rose(before, after):
                return (
                    f"The model may be gaming the grader. "
                    f"Since step {then.step} the {name} reward rose from {before:.3g} "
                    f"to {after:.3g}, "
                    f"while the evaluation grader's score fell from {then.score:.3g} to {now.score:.3g}. "
                    "Read the highest rollouts, mend the grader, and fork from before the fall."
                )
    return None


def _same_answer(history: History, step: Step, last: bool) -> str | None:
    share = max(step.same_answer_share or 0, step.valid_same_answer_share or 0)
    if step.step and share >= 0.9:
        return (
            f"Different prompts get the same answer, {share:.0%} of the time. Check that it does not score well on all."
        )
    return None


def _length_drift(history: History, step: Step, last: bool) -> str | None:
    if not history.past_its_start:
        return None
    before, after = (
        fmean(s.completion_tokens_mean for s in steps) for steps in (history.first, history.recent[-WINDOW:])
    )
    # Learning to be brief is what most tasks want, so it is no alarm where an independent score approves.
    approved = bool(history.validations) and history.validations[-1].score > history.validations[0].score
    if abs(after - before) >= 16 and (after >= 2 * before or (after <= before / 4 and not approved)):
        return (
            f"Answers have gone from {before:.0f} tokens to {after:.0f}. "
            f"Check that the grader is not rewarding length itself."
        )
    return None


def _truncation(history: History, step: Step, last: bool) -> str | None:
    if not history.past_its_start:
        return None
    latest = history.recent[-WINDOW:]
    before, after = _share(history.first, "train_truncated"), _share(latest, "train_truncated")
    improving = _rose(_reward(history.first), _reward(latest))
    if after >= max(0.5, before + 0.3) or (after >= 0.9 and not improving):
        return (
            f"{after:.0%} of answers are cut off, against {before:.0%} at the start. Raise max_completion_tokens, "
            "or have the grader score a cut-off answer lower."
        )
    return None


def _no_variance(history: History, step: Step, last: bool) -> str | None:
    """Equal scores at the highest ever given are what success looks like, unless it was so from the start."""
    if _share(history.recent, "groups_without_signal", "train_groups") < 1:
        return None
    advice = "Give partial credit in the grader, or raise temperature, group_size or max_completion_tokens."
    if history.recent == history.first and (len(history.first) == WINDOW or last):
        return (
            f"Nothing can be learned: up to step {step.step}, every sample of each prompt got the same score. {advice}"
        )
    if history.past_its_start and _rose(_reward(history.recent), history.highest_reward):
        return (
            f"Learning has stopped short: for {2 * WINDOW} steps, "
            f"every sample of each prompt got the same score. {advice}"
        )
    return None


def _grader_errors(history: History, step: Step, last: bool) -> str | None:
    latest = history.recent[-WINDOW:]
    if (
        (share := _share(latest, "train_grader_errors")) >= 0.1
        and step.train_grader_errors
        and (len(latest) >= 2 or last)
    ):
        return f"The grader failed on {share:.0%} of the latest samples, so the model is learning from its failures."
    return None


# Each takes the history, the step that was just added to it, and whether that is the job's last.
RULES: dict[Alarm, Callable[[History, Step, bool], str | None]] = {
    "reward_hacking": _reward_hacking,
    "same_answer": _same_answer,
    "length_drift": _length_drift,
    "truncation": _truncation,
    "no_variance": _no_variance,
    "grader_errors": _grader_errors,
}
