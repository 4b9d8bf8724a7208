"""What one job has shown of this installation's speed, and of its own answers and grader."""

import statistics
from collections.abc import Iterable, Sequence

from pydantic import BaseModel

from tunery.schemas.estimates import Round, Shape, Work
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.models import HardwareProfile
from tunery.trainer_jobs.estimates import cost_model
from tunery.trainer_jobs.estimates.cost_model import Load

RECENCY = 0.25


class Pace(BaseModel):
    ratios: dict[str, tuple[float, float]] = {}  # what was measured, over what it is measured against
    lengths: dict[str, dict[int, int]] = {}  # by split, how many answers had each length; negative if cut off
    lately: dict[str, float] = {}  # moving means

    def add(self, name: str, measured: float, against: float = 1) -> None:
        top, bottom = self.ratios.get(name, (0, 0))
        self.ratios[name] = top + measured, bottom + against

    def observe(
        self, work: Work, shape: Shape, hardware: HardwareProfile, settings: Hyperparameters, supervised: bool = False
    ) -> None:
        self.add("start" if work.first else "other", work.other_seconds)
        for split, done, prompts in [
            ("training", work.training, shape.training),
            ("validation", work.validation, shape.validation),
        ]:
            if not done:
                continue
            load = _load(done, prompts.shared if prompts else 0)
            for name, value in [(f"{split} seconds", done.seconds), (f"{split} tokens", load.mean_answer)]:
                self.lately[name] = RECENCY * value + (1 - RECENCY) * self.lately.get(name, value)
            if supervised:
                self.add(
                    "learning",
                    done.learning_seconds,
                    cost_model.imitating_seconds(shape.size, hardware, load, split == "training"),
                )
                continue
            counts, longest = self.lengths.setdefault(split, {}), settings.max_completion_tokens
            self.add(
                "sampling", done.sampling_seconds, cost_model.sampling_seconds(shape.size, hardware, load, longest)
            )
            self.add(f"{split} grading", done.grading_seconds, load.samples)
            for length in done.answers:
                rounded = int(float(f"{max(-longest, min(length, longest)):.2g}"))
                counts[rounded] = counts.get(rounded, 0) + 1
            if split == "training":
                self.add("learned groups", done.learned_groups, load.prompts)
            if done.learned_groups:
                once = cost_model.learning_seconds(shape.size, hardware, load, done.learned_groups)
                self.add("learning", done.learning_seconds, once * updates(settings))
                self.add("distinct", done.distinct_share)


def updates(settings: Hyperparameters) -> float:
    """The KL penalty takes one more pass forward."""
    return settings.updates_per_step + 0.45 * bool(settings.kl_coef)


def ratio(paces: Iterable[Pace], name: str, default: float) -> float:
    pairs = [pace.ratios[name] for pace in paces if name in pace.ratios]
    return sum(top for top, _ in pairs) / total if (total := sum(bottom for _, bottom in pairs)) else default


def answer_lengths(paces: Sequence[Pace], split: str, max_tokens: int) -> list[tuple[float, int]]:
    """Each length that answers would have under this limit, with its weight, shortest first.

    One that was cut off sooner is taken to go on, and to end as readily as the others did.
    """
    counts = [pair for pace in paces for pair in (pace.lengths.get(split) or pace.lengths.get("training", {})).items()]
    ended = sum(n for length, n in counts if length > 0)
    further = sum(abs(length) * n for length, n in counts) / ended if ended else max_tokens
    found = [(min(max_tokens, length if length > 0 else further - length), n) for length, n in counts]
    return sorted(found) if found else [(max_tokens, 1)]


def mean(lengths: Sequence[tuple[float, int]]) -> float:
    return sum(length * n for length, n in lengths) / sum(n for _, n in lengths)


def longest(lengths: Sequence[tuple[float, int]], draws: int) -> float:
    """What to expect of the longest of so many."""
    total, below, expected = sum(n for _, n in lengths), 0, 0.0
    for length, n in lengths:
        expected += length * (((below + n) / total) ** draws - (below / total) ** draws)
        below += n
    return expected


def _load(done: Round, shared: float) -> Load:
    answers = [max(1, abs(length)) for length in done.answers]
    return Load(
        len(done.prompts),
        len(answers),
        statistics.fmean(done.prompts),
        max(done.prompts),
        statistics.fmean(answers),
        max(answers),
        min(shared, *done.prompts),
        done.distinct_share,
    )
