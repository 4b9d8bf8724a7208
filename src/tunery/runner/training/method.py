"""What the training loop needs from a method of training."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from tunery.learner.steps.grpo import Learner
from tunery.learner.steps.supervised import SupervisedLearner
from tunery.schemas.attempts import EventReport


@dataclass(frozen=True)
class Outcome:
    """What a training step or a validation has to report."""

    summary: str  # for the message of the step's `metrics` event
    data: dict[str, Any]  # for that event's data
    metrics: dict[str, float]  # for the step's checkpoint
    events: list[EventReport] = field(default_factory=list)
    tokens: int = 0  # how many were trained on


class StepDroppedError(Exception):
    """The job must stop without finishing this step: its machine is being taken back, or it was paused while idle."""


class Method(Protocol):
    """A way of training: reinforcement, supervised, or from a trainer's episodes."""

    @property
    def learner(self) -> Learner | SupervisedLearner: ...

    def train(self, step: int) -> Outcome:
        """Take a step. Steps are counted from 1."""

    def validate(self, step: int) -> Outcome | None:
        """Measure the model as it is after `step`, or return None if there is nothing to validate on."""

    def finish(self) -> None:
        """Raise if the job, which has taken its last step, should not count as a success."""

    def stop(self) -> None:
        """Abandon any work that is under way for later steps. No step or validation follows."""
