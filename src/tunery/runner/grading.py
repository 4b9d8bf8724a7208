"""Samples groups of answers from the model being trained, and has them graded."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tunery.answers import AnswerReader, Layout
from tunery.datasets.rows import Row
from tunery.engine.choice import Sampling
from tunery.engine.model import LoadedModel
from tunery.graders.types import Answer, Reply, Scorer
from tunery.runner.sampler import Sample, sample
from tunery.runner.scoring import Tally
from tunery.runner.stopwatch import Stopwatch

# Enough to keep a judge busy, and few enough that a grader which always times out is found out soon.
SAMPLES_AT_ONCE = 16


@dataclass
class GradedGroup:
    row: Row
    where: str
    samples: list[Sample]
    answers: list[Answer]
    replies: list[Reply]
    scores: list[float | None]
    evaluation_score: float | None = None


class Grading:
    def __init__(
        self, model: LoadedModel, thinking: bool, scorer: Scorer, on_progress: Callable[[], None], stopwatch: Stopwatch
    ) -> None:
        self._stopwatch = stopwatch
        self._model = model
        self._thinking = thinking
        self._layout = Layout.of(model.entry, thinking)
        self._scorer = scorer
        self._on_progress = on_progress

    def groups(
        self, file: str, rows: Sequence[Row], count: int, sampling: Sampling, tally: Tally
    ) -> Iterator[GradedGroup]:
        prompts = [self._model.tokenizer.render(row.messages, self._thinking) for row in rows]
        stream = sample(self._model, [prompt for prompt in prompts for _ in range(count)], sampling, self._on_progress)
        size = max(4, SAMPLES_AT_ONCE // count)
        for first in range(0, len(rows), size):
            some = rows[first : first + size]
            with self._stopwatch.timing("sampling"):
                sampled = [list(itertools.islice(stream, count)) for _ in some]
            tasks = [(list(map(self._answer, samples)), row.item) for row, samples in zip(some, sampled, strict=True)]
            with self._stopwatch.timing("grading"):
                scored = self._scorer.score_many(tasks)
            for row, samples, (answers, _), replies in zip(some, sampled, tasks, scored, strict=True):
                where = f"{file}, {row.place}"
                self._on_progress()
                yield GradedGroup(row, where, samples, answers, replies, [tally.add(reply, where) for reply in replies])

    def _answer(self, sample: Sample) -> Answer:
        parts = AnswerReader(self._layout).read(sample.text, last=True)
        finish_reason = "length" if sample.truncated else "stop"
        return Answer(parts.content, finish_reason, parts.reasoning, [token.id for token in sample.tokens])
