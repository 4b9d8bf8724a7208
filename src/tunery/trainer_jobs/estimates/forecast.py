"""Predicts the seconds that a job has left and will be billed, from `cost_model` as corrected by `calibration`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tunery.schemas.estimates import Prompts, Shape
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.models import HardwareProfile
from tunery.schemas.pool_layouts import PoolLayout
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
class _Left:
    """How many times a job has yet to do each thing."""

    steps: int
    checkpoints: int  # without those that are saved by the clock
    validations: int
    starts: int


@dataclass(frozen=True)
class Forecast:
    """Predicts one job's times. A `split` is "training", for one step, or "validation", for one validation."""

    shape: Shape
    settings: Hyperparameters
    hardware: HardwareProfile
    checkpoint_seconds: float  # the interval at which checkpoints are saved between validations
    evidence: Evidence
    supervised: bool = False
    shared: bool = False  # whether the job is on a shared pool
    layout: PoolLayout = field(default_factory=PoolLayout)

    @property
    def gpus(self) -> int:
        return self.layout.nodes * self.layout.per_node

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
        """Predict how long one step or one validation takes, with its waits for the grader and for its turns."""
        turns = max(1, ratio(self.evidence.speed, "turns", 1)) if self.shared else 1
        working = turns * self.working_seconds(split)
        if split == "validation" or not self.settings.max_staleness:
            return working + self._grading_seconds(split)
        if (wait_per_answer := ratio(self.evidence.grader, "grading ahead", -1)) >= 0:
            return working + self._batches(split) * self.load(split).samples * wait_per_answer
        # The pool works on one step while the grader works on another, so the slower of the two sets the pace.
        return max(working, self._grading_seconds(split))

    def working_seconds(self, split: str) -> float:
        """Predict how long the pool works on one step or one validation: its sampling and its learning."""
        load = self.load(split)
        size = self.shape.size
        speed = self.evidence.speed
        settings = self.settings
        # How many times slower this installation is than the cost model. Each factor stands in for the other.
        sampling_factor = ratio(speed, "sampling", ratio(speed, "learning", 1))
        learning_factor = ratio(speed, "learning", sampling_factor)
        if self.supervised:
            return learning_factor * cost_model.supervised_seconds(
                size, self.hardware, load, split == "training", self.layout
            )
        batches = self._batches(split)
        sampling = cost_model.sampling_seconds(size, self.hardware, load, settings.max_completion_tokens, self.layout)
        sampling *= batches * sampling_factor
        if split == "validation":
            return sampling
        learned_groups = load.prompts * min(1, self._signal_share * batches)
        update = cost_model.learning_seconds(size, self.hardware, load, learned_groups, self.layout)
        learning = learning_factor * update * calibration.update_equivalents(settings)
        return (sampling + learning) * cost_model.busy_share(self.layout, settings.max_staleness, sampling, learning)

    def remaining_seconds(self, steps_done: int | None, averages: dict[str, float]) -> float:
        """Predict the seconds until the job ends. `steps_done` is None if the job has not started.

        `averages` is the job's own `Calibration.lately`. A time measured there replaces the predicted time.
        """
        left = self._left(steps_done)
        step_seconds = averages.get("training seconds") or self.round_seconds("training")
        seconds = left.steps * (step_seconds + self._overhead("other", DEFAULT_OTHER_SECONDS))
        timed_saves = min(left.steps, seconds / max(self.checkpoint_seconds, 1e-3))
        seconds += max(left.checkpoints, timed_saves) * self._overhead("saving", DEFAULT_SAVING_SECONDS)
        if left.validations:
            seconds += left.validations * (averages.get("validation seconds") or self.round_seconds("validation"))
        return seconds + left.starts * self._overhead("start", cost_model.MACHINES[self.hardware.device].start_seconds)

    def billed_seconds(self, steps_done: int | None, averages: dict[str, float]) -> float:
        """Predict how much of `remaining_seconds` each GPU is billed: on a shared pool, only its work for the job."""
        left = self._left(steps_done)
        if not self.shared:
            unbilled = min(ratio(self.evidence.speed, "unbilled start", 0), self._overhead("start", 0))
            return self.remaining_seconds(steps_done, averages) - left.starts * unbilled
        return sum(
            count * (averages.get(f"{split} working seconds") or self.working_seconds(split))
            for split, count in [("training", left.steps), ("validation", left.validations)]
            if count
        )

    @property
    def _signal_share(self) -> float:
        return ratio(self.evidence.grader, "learned groups", 1)

    def _batches(self, split: str) -> int:
        """A step samples up to `sampling_rounds` batches, until it has a full batch of groups with signal."""
        rounds = self.settings.sampling_rounds if split == "training" else 1
        return min(rounds, math.ceil(1 / self._signal_share)) if self._signal_share else rounds

    def _grading_seconds(self, split: str) -> float:
        if self.supervised:
            return 0
        grader = self.evidence.grader
        per_answer = ratio(grader, f"{split} grading", ratio(grader, "training grading", DEFAULT_GRADING_SECONDS))
        return self._batches(split) * self.load(split).samples * per_answer

    def _overhead(self, name: str, default: float) -> float:
        """Predict a time that `Calibration.add_overhead` measures. A shared pool's is no guide to other compute."""
        alone = ratio(self.evidence.speed, name, default)
        return ratio(self.evidence.speed, f"shared {name}", alone) if self.shared else alone

    def _left(self, steps_done: int | None) -> _Left:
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
        stops = stops_left(self.settings.eval_interval) + reviews - counted_twice + 1 if steps_left > 0 else 0
        return _Left(
            steps=steps_left,
            checkpoints=stops,
            validations=stops + not_started if self.shape.validation else 0,  # it also validates before its first step
            starts=not_started + reviews,  # the runner starts again after each review
        )
