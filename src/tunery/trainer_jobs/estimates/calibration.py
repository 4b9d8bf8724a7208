"""Records what a job has measured: this installation's speed, the lengths of its answers and its grader's time.

`forecast` uses these measurements to correct `cost_model`, both for the job itself and for later jobs.
"""

import statistics
from collections.abc import Iterable, Sequence

from pydantic import BaseModel

from tunery.schemas.estimates import Round, Shape, Work
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.models import HardwareProfile
from tunery.schemas.pool_layouts import PoolLayout
from tunery.trainer_jobs.estimates import cost_model
from tunery.trainer_jobs.estimates.cost_model import ONE_RANK, Load

NEWEST_WEIGHT = 0.25  # the weight of the newest value in an exponential moving average
# The keys of `Calibration.ratios` that describe a job's grader and its answers, and so hold on any GPUs.
_OF_ANY_LAYOUT = ("training grading", "validation grading", "grading ahead", "learned groups", "distinct")

# A distribution of lengths: pairs of a length in tokens and how often it occurs, shortest first.
Histogram = Sequence[tuple[float, int]]


class Calibration(BaseModel):
    """One job's calibration. It is stored as JSON in the job's `pace` column, so its fields and keys must stay.

    `ratios` holds a running numerator and denominator under each of these keys:

    - "sampling", "learning": the seconds of work for this job, over the seconds that `cost_model` predicts
    - "training grading", "validation grading": the grader's seconds for each answer
    - "grading ahead": in a job that works ahead, the part of "training grading" that the learner still waited for
    - "start", "saving", "other": the seconds for each start-up, each checkpoint, and the rest of each step
    - "unbilled start": with dedicated compute, the part of "start" that is spent waiting for the pool to be ready
    - "shared start", "shared saving", "shared other": the same on a shared pool, which is warm and has neighbours
    - "turns": on a shared pool, the seconds that the runner waited for it, over the seconds that it worked for the job
    - "learned groups": the share of groups that had signal (unequal scores), and so were learned from
    - "distinct": the mean of `Load.distinct_share`
    """

    ratios: dict[str, tuple[float, float]] = {}
    # For each split, the number of answers of each length. The length of a cut-off answer is negated.
    lengths: dict[str, dict[int, int]] = {}
    # Moving averages: "<split> seconds" of a whole step or validation, "<split> working seconds" of its sampling and
    # learning, and "<split> tokens" of an answer.
    lately: dict[str, float] = {}
    elapsed: float | None = None  # how long the job's runners have run; earlier releases did not keep it
    layout: PoolLayout = ONE_RANK  # the one on which its times were measured

    def move_to(self, layout: PoolLayout) -> None:
        """Note the layout that the job is on. If that is a new one, forget the times that the last one gave."""
        layout = without_explanation(layout)
        if layout != self.layout:
            self.layout = layout
            self.ratios = {name: sums for name, sums in self.ratios.items() if name in _OF_ANY_LAYOUT}
            self.lately = {name: mean for name, mean in self.lately.items() if not name.endswith("seconds")}

    def add(self, name: str, numerator: float, denominator: float = 1) -> None:
        """Add one measurement to the ratio called `name`."""
        numerator_sum, denominator_sum = self.ratios.get(name, (0, 0))
        self.ratios[name] = numerator_sum + numerator, denominator_sum + denominator

    def add_overhead(self, name: str, seconds: float, shared: bool) -> None:
        """Add the time of one start-up, one checkpoint, or the rest of one step."""
        self.add(f"shared {name}" if shared else name, seconds)
        self.elapsed = (self.elapsed or 0) + seconds

    def observe(
        self,
        work: Work,
        shape: Shape,
        hardware: HardwareProfile,
        settings: Hyperparameters,
        supervised: bool = False,
        shared: bool = False,
    ) -> None:
        """Add the measurements from one of the runner's reports. `shared` says whether it is on a shared pool."""
        self.add_overhead("start" if work.first else "other", work.other_seconds, shared)
        max_tokens = settings.max_completion_tokens
        for split, measured, prompts in [
            ("training", work.training, shape.training),
            ("validation", work.validation, shape.validation),
        ]:
            if not measured:
                continue
            load = _measured_load(measured, prompts.shared if prompts else 0)
            sampling, learning = measured.working_seconds
            self.elapsed = (self.elapsed or 0) + measured.seconds
            self._average(f"{split} seconds", measured.seconds)
            self._average(f"{split} working seconds", sampling + learning)
            self._average(f"{split} tokens", load.mean_answer)
            if shared and settings.max_staleness:  # its waits overlap its work, so they say nothing of its neighbours
                self.add("turns", 0, 0)
            elif shared:
                self.add("turns", measured.sampling_seconds + measured.learning_seconds, sampling + learning)
            if supervised:
                predicted = cost_model.supervised_seconds(shape.size, hardware, load, split == "training", self.layout)
                self.add("learning", learning, predicted)
                continue
            to_sample = cost_model.sampling_seconds(shape.size, hardware, load, max_tokens, self.layout)
            to_learn = cost_model.learning_seconds(shape.size, hardware, load, measured.learned_groups, self.layout)
            to_learn *= update_equivalents(settings)
            busy = cost_model.busy_share(self.layout, settings.max_staleness, to_sample, to_learn)
            self.add("sampling", sampling, busy * to_sample)
            is_ahead = settings.max_staleness and split == "training"
            self.add("grading ahead" if is_ahead else f"{split} grading", measured.grading_seconds, load.samples)
            counts = self.lengths.setdefault(split, {})
            for length in measured.answers:
                clamped = max(-max_tokens, min(length, max_tokens))
                rounded = int(float(f"{clamped:.2g}"))  # two significant digits keep the stored histogram small
                counts[rounded] = counts.get(rounded, 0) + 1
            if split == "training":
                self.add("learned groups", measured.learned_groups, load.prompts)
            if measured.learned_groups:
                self.add("learning", learning, busy * to_learn)
                self.add("distinct", measured.distinct_share)

    def _average(self, name: str, value: float) -> None:
        self.lately[name] = NEWEST_WEIGHT * value + (1 - NEWEST_WEIGHT) * self.lately.get(name, value)


def without_explanation(layout: PoolLayout) -> PoolLayout:
    """Return a layout in the form in which calibrations store and compare it."""
    return layout.model_copy(update={"explanation": ""})


def update_equivalents(settings: Hyperparameters) -> float:
    """Return the cost of a step's learning, counted in updates. The KL penalty adds a forward pass, worth 0.45."""
    return settings.updates_per_step + 0.45 * bool(settings.kl_coef)


def ratio(calibrations: Iterable[Calibration], name: str, default: float) -> float:
    """Return the ratio called `name`, pooled over several jobs, or `default` if none of them measured it."""
    pairs = [calibration.ratios[name] for calibration in calibrations if name in calibration.ratios]
    denominator_sum = sum(denominator for _, denominator in pairs)
    return sum(numerator for numerator, _ in pairs) / denominator_sum if denominator_sum else default


def answer_lengths(calibrations: Sequence[Calibration], split: str, max_tokens: int) -> Histogram:
    """Predict the lengths of answers under a limit of `max_tokens`, from the answers of the jobs given.

    An answer that was cut off by a lower limit is assumed to go on, with the same chance of ending at each token as the
    others had. With no answers to go by, every answer is assumed to reach the limit.
    """
    observed = list[tuple[int, int]]()
    for calibration in calibrations:
        observed += (calibration.lengths.get(split) or calibration.lengths.get("training", {})).items()
    finished = sum(count for length, count in observed if length > 0)
    extra_tokens = sum(abs(length) * count for length, count in observed) / finished if finished else max_tokens
    predicted = [
        (min(max_tokens, length if length > 0 else extra_tokens + abs(length)), count) for length, count in observed
    ]
    return sorted(predicted) or [(max_tokens, 1)]


def mean_length(lengths: Histogram) -> float:
    return sum(length * count for length, count in lengths) / sum(count for _, count in lengths)


def expected_longest(lengths: Histogram, draws: int) -> float:
    """Return the expected maximum of `draws` independent draws from the histogram."""
    total = sum(count for _, count in lengths)
    shorter = 0
    expected = 0.0
    for length, count in lengths:
        # The chance that no draw is longer than this length, less the chance that every draw is shorter.
        expected += length * (((shorter + count) / total) ** draws - (shorter / total) ** draws)
        shorter += count
    return expected


def _measured_load(measured: Round, shared_prefix: float) -> Load:
    answers = [max(1, abs(length)) for length in measured.answers]
    return Load(
        len(measured.prompts),
        len(answers),
        statistics.fmean(measured.prompts),
        max(measured.prompts),
        statistics.fmean(answers),
        max(answers),
        min(shared_prefix, *measured.prompts),
        measured.distinct_share,
    )
