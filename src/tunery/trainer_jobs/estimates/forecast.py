"""Works out how many seconds a job has left."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tunery.schemas.estimates import Prompts, Shape
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.models import HardwareProfile
from tunery.trainer_jobs.estimates import calibration, cost_model
from tunery.trainer_jobs.estimates.calibration import Pace, ratio
from tunery.trainer_jobs.estimates.cost_model import Load

GRADING_SECONDS = 0.002
SAVING_SECONDS = 0.5


@dataclass(frozen=True)
class Evidence:
    """Earlier jobs on the same base model."""

    speed: Sequence[Pace] = ()
    answers: Sequence[Pace] = ()  # those whose answers are likeliest to be like this job's
    grader: Sequence[Pace] = ()  # those with the same grader


@dataclass(frozen=True)
class Forecast:
    shape: Shape
    settings: Hyperparameters
    hardware: HardwareProfile
    checkpoint_seconds: float
    evidence: Evidence
    supervised: bool = False

    @property
    def steps(self) -> int:
        return self.settings.steps_for(self.shape.training.rows)

    def load(self, split: str) -> Load:
        prompts: Prompts = getattr(self.shape, split)
        count = self.settings.batch_size if split == "training" else prompts.rows
        if self.supervised:
            return Load(count, count, prompts.mean, prompts.mean, prompts.taught, prompts.taught, prompts.shared)
        samples = count * (self.settings.group_size if split == "training" else 1)
        answers = calibration.answer_lengths(self.evidence.answers, split, self.settings.max_completion_tokens)
        longest_prompt = calibration.longest([(length, 1) for length in prompts.quantiles], count)
        lengths = prompts.mean, longest_prompt, calibration.mean(answers), calibration.longest(answers, samples)
        return Load(count, samples, *lengths, prompts.shared, ratio(self.evidence.answers, "distinct", 1))

    def round_seconds(self, split: str) -> float:
        load, size, evidence, settings = self.load(split), self.shape.size, self.evidence, self.settings
        slowness = ratio(evidence.speed, "sampling", ratio(evidence.speed, "learning", 1))
        learning = ratio(evidence.speed, "learning", slowness)
        if self.supervised:
            return learning * cost_model.imitating_seconds(size, self.hardware, load, split == "training")
        seconds = slowness * cost_model.sampling_seconds(size, self.hardware, load, settings.max_completion_tokens)
        seconds += load.samples * ratio(
            evidence.grader, f"{split} grading", ratio(evidence.grader, "training grading", GRADING_SECONDS)
        )
        if split == "validation":
            return seconds
        signal = ratio(evidence.grader, "learned groups", 1)
        rounds = min(settings.sampling_rounds, math.ceil(1 / signal) if signal else math.inf)
        once = cost_model.learning_seconds(size, self.hardware, load, load.prompts * min(1, signal * rounds))
        return rounds * seconds + learning * once * calibration.updates(settings)

    def remaining_seconds(self, done: int | None, lately: dict[str, float]) -> float:
        """`done` is None before the job has begun. Its own recent steps, where it has any, replace the arithmetic."""
        settings, speed, first = self.settings, self.evidence.speed, (done or 0) + 1
        every = (settings.eval_interval, settings.review_every or self.steps)
        both = math.lcm(*every)
        stops = sum(
            sign * ((self.steps - 1) // n - (first - 1) // n) for sign, n in [(1, every[0]), (1, every[1]), (-1, both)]
        )
        stops = stops + 1 if first <= self.steps else 0
        step = (lately.get("training seconds") or self.round_seconds("training")) + ratio(speed, "other", 0.02)
        seconds = (left := self.steps - first + 1) * step
        saves = max(stops, min(left, seconds / max(self.checkpoint_seconds, 1e-3)))
        seconds += saves * ratio(speed, "saving", SAVING_SECONDS)
        if self.shape.validation:
            seconds += (stops + (done is None)) * (lately.get("validation seconds") or self.round_seconds("validation"))
        starts = (done is None) + (
            (self.steps - 1) // every[1] - (first - 1) // every[1] if left else 0
        )  # after reviews
        return seconds + starts * ratio(speed, "start", cost_model.MACHINES[self.hardware.device].start_seconds)
