"""Samples groups of answers from the model being trained, and has them graded.

A group is all the answers sampled for one row. A task is a set of rows with its grader; a job has one task or several.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from typing import Any

from tunery.answers.layout import Layout
from tunery.datasets.rows import Row
from tunery.datasets.store import RowStore
from tunery.engine.tokens import SamplingParams
from tunery.graders.types import Answer, Reply
from tunery.runner.rollouts.episodes import EpisodeSampler, read_turn
from tunery.runner.rollouts.grader_workers import GraderWorkers, TaskGrader
from tunery.runner.rollouts.sampler import PoolSampler, Sample, TextModel
from tunery.runner.scoring import GraderHealth, SameAnswers
from tunery.schemas.pool_operations import JsonSchema
from tunery.schemas.rollouts import SAME_ANSWER_PROMPTS, Split
from tunery.schemas.tasks import Task
from tunery.schemas.tool_calls import numbered_calls


@dataclass(eq=False)
class OpenTask:
    """A task with its rows fetched, and its environment open if it has one."""

    task: Task
    training: RowStore
    validation: RowStore | None
    grader: TaskGrader
    evaluation_grader: TaskGrader | None
    episodes: EpisodeSampler | None = None
    schema: JsonSchema | None = None  # what the task's `response_format` holds answers to
    health: GraderHealth = field(default_factory=GraderHealth)
    # The minimum is high enough that a run of one label in a classification task is not taken for a collapse.
    same_answers: SameAnswers = field(
        default_factory=lambda: SameAnswers(min_prompts=16, max_prompts=SAME_ANSWER_PROMPTS)
    )


@dataclass
class GradedGroup:
    """One row's answers, as tokens for the learner (`samples`) and as text for the grader, with its replies."""

    task: OpenTask
    row: Row
    location: str  # the file and the row, for messages
    samples: list[Sample]
    answers: list[Answer]
    replies: list[Reply] = field(default_factory=list)
    scores: list[float | None] = field(default_factory=list)
    evaluation: Reply | None = None  # the evaluation grader's reply, which only validation asks for
    evaluation_score: float | None = None
    null_columns: Sequence[str] = ()  # those of the task's columns that the row lacks
    is_chosen: bool = False  # whether its step learns from it
    staleness: list[int] = field(default_factory=list)  # how many steps old each answer is when its step is reached


@dataclass(frozen=True)
class Purpose:
    """What some groups are for: a step's training, or the validation after it."""

    step: int
    split: Split
    trainer_state: dict[str, float]  # what reward functions are told of the job's progress


@dataclass
class _Pending:
    """A row's group on its way from the sampler through the graders."""

    task: OpenTask
    row: Row
    sampled: Sequence[Future[Any]] = ()  # a `Sample` for each answer, or for an episode that and its `Answer`
    layout: Layout | None = None  # how to read a single answer
    group: GradedGroup | None = None  # set once every answer has been sampled
    gradings: list[Future[list[Reply]]] = field(default_factory=list)  # the grader's, then the evaluation grader's

    @property
    def is_whole(self) -> bool:
        return all(future.done() for future in self.sampled)

    def graded(self) -> GradedGroup | None:
        """Return the group with its replies, or None if it has not got them all yet."""
        if not (self.group and all(future.done() for future in self.gradings)):
            return None
        self.group.replies, *evaluations = (future.result() for future in self.gradings)
        self.group.evaluation = evaluations[0][0] if evaluations else None
        return self.group


@dataclass(frozen=True)
class GroupSampler:
    """Samples groups, and has each graded as soon as it is whole. Several threads may use it at once."""

    model: TextModel
    sampler: PoolSampler
    thinking: bool
    workers: GraderWorkers

    def groups(
        self, purpose: Purpose, rows: Sequence[tuple[OpenTask, Row]], count: int, sampling: SamplingParams
    ) -> Iterator[GradedGroup]:
        """Yield a graded group of `count` samples for each row, in the order of the rows, whichever ends first."""
        pending = [_Pending(task, row) for task, row in rows]
        changed: SimpleQueue[_Pending] = SimpleQueue()

        def follow(each: _Pending, futures: Sequence[Future[Any]]) -> None:
            for future in futures:
                future.add_done_callback(lambda _: changed.put(each))

        def grade_if_whole(each: _Pending) -> None:
            if not each.group and each.is_whole:
                self._start_grading(each, purpose)
                follow(each, each.gradings)

        self._start_sampling(pending, count, sampling, purpose.step)
        for each in pending:
            follow(each, each.sampled)
        for due in pending:
            grade_if_whole(due)
            while not (group := due.graded()):
                latest = changed.get()
                grade_if_whole(due if self.workers.keeps_order else latest)
            yield group

    def _start_sampling(self, pending: list[_Pending], count: int, sampling: SamplingParams, step: int) -> None:
        """Start `count` samples for each row: single answers, or episodes if its task has an environment."""
        for episodes in dict.fromkeys(each.task.episodes for each in pending):
            alike = [each for each in pending if each.task.episodes is episodes]
            futures: Sequence[Future[Any]]
            if episodes:
                futures = episodes.start([each.row for each in alike], count, sampling, step)
            else:
                prompts = []
                for each in alike:
                    prompt, each.layout = self._prompt_and_layout(each.task, each.row)
                    prompts += [prompt] * count
                schemas = [each.task.schema for each in alike for _ in range(count)]
                futures = self.sampler.start(prompts, sampling, schemas, step)
            for index, each in enumerate(alike):
                each.sampled = futures[index * count : (index + 1) * count]

    def _start_grading(self, each: _Pending, purpose: Purpose) -> None:
        task = each.task
        sampled = [future.result() for future in each.sampled]
        if each.layout is not None:
            sampled = [(sample, self._answer(sample, each.layout)) for sample in sampled]
        validating = purpose.split == "validation"
        file = task.task.param(task.task.validation_source if validating else "training_file")
        each.group = GradedGroup(
            task,
            each.row,
            f"{file}, {each.row.place}",
            [sample for sample, _ in sampled],
            [replace(answer, trainer_state=purpose.trainer_state) for _, answer in sampled],
            null_columns=sorted(task.grader.columns - each.row.item.keys()),
        )
        graders = [task.grader, *([task.evaluation_grader] if validating and task.evaluation_grader else [])]
        answered = each.group.answers, each.row.item
        each.gradings = [self.workers.grade(grader, answered, purpose.step) for grader in graders]

    def _prompt_and_layout(self, task: OpenTask, row: Row) -> tuple[list[int], Layout]:
        """Return the prompt for a single answer, and how to read that answer."""
        opening = row.opening
        if (
            task.schema is not None
        ):  # as in serving, the schema applies from the first token, which leaves no room to think
            return self.model.tokenizer.render(opening.messages, json_answer=True), Layout()
        prompt = self.model.tokenizer.render(opening.messages, self.thinking, opening.template_tools)
        return prompt, Layout.of(self.model.entry, self.thinking, opening.template_tools or (), opening.ends_in_results)

    def _answer(self, sample: Sample, layout: Layout) -> Answer:
        parts = read_turn(self.model, layout, sample.tokens)
        finish_reason = "length" if sample.truncated else "stop"
        token_ids = [token.id for token in sample.tokens]
        return Answer(
            parts.content,
            finish_reason,
            parts.reasoning,
            token_ids,
            tool_calls=numbered_calls(parts.calls),
            raw_text=sample.text,
        )
