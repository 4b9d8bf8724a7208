"""Samples groups of answers from the model being trained, and has them graded."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace

from tunery.answers import AnswerReader, Layout
from tunery.datasets.rows import Row
from tunery.datasets.store import RowStore
from tunery.engine.model import LoadedModel
from tunery.engine.sampling import Sampling
from tunery.environments.hosts import Environment
from tunery.graders.types import Answer, Reply, Scorer
from tunery.runner.rollouts.episodes import Player
from tunery.runner.rollouts.sampler import Sample, Sampler
from tunery.runner.scoring import GraderHealth, Sameness
from tunery.runner.training.stopwatch import Stopwatch
from tunery.schemas.models import MAX_SAMPLED_ROWS
from tunery.schemas.tasks import Task

# Enough to keep a judge busy, and few enough that a grader which always times out is found out soon.
SAMPLES_AT_ONCE = 16


@dataclass(eq=False)
class OpenTask:
    """A task with its rows fetched and its graders loaded."""

    task: Task
    training: RowStore
    validation: RowStore | None
    scorer: Scorer
    evaluation_scorer: Scorer | None
    environment: Environment | None = None
    health: GraderHealth = field(default_factory=GraderHealth)
    # Enough prompts that a run of one label in a classification task is not taken for a collapse.
    sameness: Sameness = field(default_factory=lambda: Sameness(fewest=16, most=32))


@dataclass
class GradedGroup:
    task: OpenTask
    row: Row
    where: str
    samples: list[Sample]
    answers: list[Answer]
    replies: list[Reply] = field(default_factory=list)
    scores: list[float | None] = field(default_factory=list)
    evaluation: Reply | None = None  # the evaluation grader's, in validation
    evaluation_score: float | None = None


@dataclass(frozen=True)
class Grading:
    model: LoadedModel
    sampler: Sampler
    thinking: bool
    grader_thread: Executor
    stopwatch: Stopwatch
    on_progress: Callable[[], None]

    def groups(
        self, file: str, rows: Sequence[tuple[OpenTask, Row]], count: int, sampling: Sampling
    ) -> Iterator[GradedGroup]:
        """In order, with their replies. A few groups are graded while the next few are sampled."""
        streams = {
            environment: self._stream(
                environment, [row for task, row in rows if task.environment is environment], count, sampling
            )
            for environment in {task.environment for task, _ in rows}
        }
        size, grading = max(4, SAMPLES_AT_ONCE // count), None
        for first in range(0, len(rows), size):
            with self.stopwatch.timing("sampling"):
                some = [
                    _group(task, row, file, list(itertools.islice(streams[task.environment], count)))
                    for task, row in rows[first : first + size]
                ]
            yield from self._await(grading)
            grading = self.grader_thread.submit(_grade, some, validating=file == "validation_file")
        yield from self._await(grading)

    def _await(self, grading: Future[list[GradedGroup]] | None) -> list[GradedGroup]:
        with self.stopwatch.timing("grading"):
            groups = grading.result() if grading else []
        self.on_progress()
        return groups

    def _stream(
        self, environment: Environment | None, rows: list[Row], count: int, sampling: Sampling
    ) -> Iterator[tuple[Sample, Answer]]:
        if not environment:
            prompts = [self.model.tokenizer.render(row.messages, self.thinking) for row in rows]
            samples = self.sampler([prompt for prompt in prompts for _ in range(count)], sampling, self.on_progress)
            yield from ((sample, self._answer(sample)) for sample in samples)
            return
        for first in range(0, len(rows), size := MAX_SAMPLED_ROWS // count):
            own = replace(sampling, seed=None if sampling.seed is None else sampling.seed + first * count)
            player = Player(self.model, self.sampler, self.thinking, environment, own, self.on_progress)
            yield from player.episodes(rows[first : first + size], count)

    def _answer(self, sample: Sample) -> Answer:
        parts = AnswerReader(Layout.of(self.model.entry, self.thinking)).read(sample.text, last=True)
        finish_reason = "length" if sample.truncated else "stop"
        return Answer(parts.content, finish_reason, parts.reasoning, [token.id for token in sample.tokens])


def _group(task: OpenTask, row: Row, file: str, sampled: list[tuple[Sample, Answer]]) -> GradedGroup:
    where = f"{task.task.param(file)}, {row.place}"
    return GradedGroup(task, row, where, [sample for sample, _ in sampled], [answer for _, answer in sampled])


def _grade(groups: list[GradedGroup], validating: bool) -> list[GradedGroup]:
    for task in dict.fromkeys(group.task for group in groups):
        own = [group for group in groups if group.task is task]
        for group, replies in zip(own, task.scorer.replies([(g.answers, g.row.item) for g in own]), strict=True):
            group.replies = replies
        if validating and task.evaluation_scorer:
            scored = task.evaluation_scorer.replies([(g.answers, g.row.item) for g in own])
            for group, (reply,) in zip(own, scored, strict=True):
                group.evaluation = reply
    return groups
