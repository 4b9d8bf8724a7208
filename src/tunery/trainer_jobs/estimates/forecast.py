"""Predicts how many seconds a job has left, from `cost_model` as corrected by the measurements in `calibration`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tunery.schemas.estimates import Prompts, Shape
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.models import HardwareProfile
from tunery.trainer_jobs.estimates import calibration, cost_model
from tunery.trainer_jobs.estimates.calibration import Calibration, ratio
from tunery.trainer_jobs.estimates.cost_model import Load

# These stand in until a job has measured the real times.
DEFAULT_GRADING_SECONDS = 0.002  # for each answer
DEFAULT_SAVING_SECONDS = 0.5  # for each checkpoint
DEFAULT_OTHER_SECONDS = 0.02  # for each step


@dataclass(frozen=True)
class Evidence:
    """The calibrations that a forecast rests on: those of earlier jobs on the same base model, or the job's own."""

    speed: Sequence[Calibration] = ()  # for the speed of the machine
    answers: Sequence[Calibration] = ()  # for the lengths of answers, from the jobs that are most like this one
    # For the grader's time and the share of groups with signal (unequal scores), from jobs with this grader.
    grader: Sequence[Calibration] = ()


@dataclass(frozen=True)
class Forecast:
    """Predicts one job's times. A `split` is "training", for one step, or "validation", for one validation."""

    shape: Shape
    settings: Hyperparameters
    hardware: HardwareProfile
    checkpoint_seconds: float  # the interval at which checkpoints are saved between validations
    evidence: Evidence
    supervised: bool = False

    @property
    def steps(self) -> int:
        return self.settings.steps_for(self.shape.training.rows)

    def load(self, split: str) -> Load:
        """Predict the amount of work in one step or one validation."""
        prompts: Prompts = getattr(self.shape, split)
        count = self.settings.batch_size if split == "training" else prompts.rows
        if self.supervised:
            return Load(count, count, prompts.mean, prompts.mean, prompts.taught, prompts.taught, prompts.shared)
        samples = count * (self.settings.group_size if split == "training" else 1)
        answers = calibration.answer_lengths(self.evidence.answers, split, self.settings.max_completion_tokens)
        return Load(
            prompts=count,
            samples=samples,
            mean_prompt=prompts.mean,
            longest_prompt=calibration.expected_longest([(length, 1) for length in prompts.quantiles], count),
            mean_answer=calibration.mean_length(answers),
            longest_answer=calibration.expected_longest(answers, samples),
            shared_prefix=prompts.shared,
            distinct_share=ratio(self.evidence.answers, "distinct", 1),
        )

    def round_seconds(self, split: str) -> float:
        """Predict the time that one step or one validation spends on sampling, grading and learning."""
        load = self.load(split)
        size = self.shape.size
        evidence = self.evidence
        settings = self.settings
        # How many times slower this installation is than the cost model. Each factor stands in for the other.
        sampling_factor = ratio(evidence.speed, "sampling", ratio(evidence.speed, "learning", 1))
        learning_factor = ratio(evidence.speed, "learning", sampling_factor)
        if self.supervised:
            return learning_factor * cost_model.supervised_seconds(size, self.hardware, load, split == "training")
        sampling = cost_model.sampling_seconds(size, self.hardware, load, settings.max_completion_tokens)
        grading_per_answer = ratio(
            evidence.grader, f"{split} grading", ratio(evidence.grader, "training grading", DEFAULT_GRADING_SECONDS)
        )
        batch_seconds = sampling_factor * sampling + load.samples * grading_per_answer
        if split == "validation":
            return batch_seconds
        # A step samples up to `sampling_rounds` batches, until it has a full batch of groups with signal.
        signal_share = ratio(evidence.grader, "learned groups", 1)
        batches = min(settings.sampling_rounds, math.ceil(1 / signal_share) if signal_share else math.inf)
        update = cost_model.learning_seconds(size, self.hardware, load, load.prompts * min(1, signal_share * batches))
        return batches * batch_seconds + learning_factor * update * calibration.update_equivalents(settings)

    def remaining_seconds(self, steps_done: int | None, averages: dict[str, float]) -> float:
        """Predict the seconds until the job ends. `steps_done` is None if the job has not started.

        `averages` is the job's own `Calibration.lately`. A time measured there replaces the predicted time.
        """
        speed = self.evidence.speed
        not_started = steps_done is None
        done = steps_done or 0
        steps_left = self.steps - done

        def stops_left(interval: int) -> int:
            """Count the remaining steps, other than the last, whose number is a multiple of `interval`."""
            return (self.steps - 1) // interval - done // interval

        review_interval = self.settings.review_every or self.steps
        reviews = stops_left(review_interval) if steps_left else 0
        # The job validates and saves at each `eval_interval`, at each review and at its last step.
        counted_twice = stops_left(math.lcm(self.settings.eval_interval, review_interval))
        validations = stops_left(self.settings.eval_interval) + reviews - counted_twice + 1 if steps_left > 0 else 0
        step_seconds = averages.get("training seconds") or self.round_seconds("training")
        seconds = steps_left * (step_seconds + ratio(speed, "other", DEFAULT_OTHER_SECONDS))
        timed_saves = min(steps_left, seconds / max(self.checkpoint_seconds, 1e-3))
        seconds += max(validations, timed_saves) * ratio(speed, "saving", DEFAULT_SAVING_SECONDS)
        if self.shape.validation:
            validation_seconds = averages.get("validation seconds") or self.round_seconds("validation")
            seconds += (validations + not_started) * validation_seconds  # a job also validates before its first step
        starts = not_started + reviews  # the runner starts again after each review
        return seconds + starts * ratio(speed, "start", cost_model.MACHINES[self.hardware.device].start_seconds)
