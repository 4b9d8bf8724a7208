"""The `python` grader: a tenant's `grade(sample, item)`, or reward functions written for TRL, run in the sandbox."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from tunery.graders.source_outlines import outlines
from tunery.graders.types import Answer, AnySandbox, Reply, Sandboxes, Scorer
from tunery.schemas.base import InvalidInputError
from tunery.schemas.graders import PythonGrader, Source
from tunery.schemas.hyperparameters import MAX_SCORE

LOAD_SECONDS = 30.0
# Each field of a row is an argument to TRL's reward functions, except these, whose names TRL keeps for itself.
_NOT_COLUMNS = {"prompt", "completion", "log_extra", "log_metric"}


def check_syntax(*sources: Source, noun: str = "grader") -> None:
    """Raise InvalidInputError if a source does not parse. None of it is run. `noun` names it in the message."""
    for outline in outlines([source.code for source in sources]):
        if outline.problem:
            raise InvalidInputError(f"{noun}{outline.problem}", f"{noun}.source")


class PythonScorer(Scorer):
    """Scores answers with a tenant's code, in a worker process that is kept between calls and replaced if killed."""

    def __init__(
        self, grader: PythonGrader, timeout: float, sandboxes: Sandboxes, progress: dict[str, int] | None = None
    ) -> None:
        """Prepare the grader. Its worker starts on first use.

        `progress` is what TRL's functions get as `trainer_state`. The caller keeps it up to date.
        """
        self._grader = grader
        self._timeout = timeout
        self._sandboxes = sandboxes
        self._progress = {"global_step": 0, "max_steps": 1} if progress is None else progress
        self._sandbox: AnySandbox | None = None
        self._functions: list[str] = []  # the names of the reward functions; empty if the source has `grade`
        self._printed_on_load = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._sandbox:
            self._sandbox.close()

    def check(self) -> None:
        """Run the source's top level, and raise InvalidInputError if that fails or defines nothing to score with."""
        if error := self._load().error:
            raise InvalidInputError(f"The grader could not be loaded:\n{error}", "grader.source")

    def grade(self, answer: str, item: dict[str, Any], finish_reason: str = "stop") -> Reply:
        """Score one answer that is given as text."""
        return self.score([Answer(answer, finish_reason)], item)[0]

    def score(self, answers: Sequence[Answer], item: dict[str, Any]) -> list[Reply]:
        loaded = self._load()
        if loaded.error:
            return [loaded] * len(answers)
        if self._functions:
            return self._score_as_trl(answers, item)
        return [_within_bounds(self.call({"sample": answer.sample, "item": item}), "grade") for answer in answers]

    def call(self, request: dict[str, Any], samples: int = 1) -> Reply:
        """Send one request to the worker, allowing it the time for `samples` answers."""
        loaded = self._load()
        if loaded.error or not self._sandbox:
            return loaded
        reply = self._sandbox.call(request, self._timeout * samples)
        reply = replace(reply, output=self._printed_on_load + reply.output)
        self._printed_on_load = ""
        return reply

    def _score_as_trl(self, answers: Sequence[Answer], item: dict[str, Any]) -> list[Reply]:
        """Call the reward functions once for all the answers, with the arguments that TRL's GRPOTrainer passes.

        Completions are text if the row's prompt is text, and lists of messages if it is a conversation. Whatever the
        functions print goes into the first answer's reply.
        """
        prompt = item.get("prompt", item.get("messages", []))
        count = len(answers)
        request = {name: [value] * count for name, value in item.items() if name not in _NOT_COLUMNS} | {
            "prompts": [prompt] * count,
            "completions": [
                answer.text if isinstance(prompt, str) else answer.turns or [answer.sample["choices"][0]["message"]]
                for answer in answers
            ],
            "completion_ids": [list(answer.token_ids) for answer in answers],
            "trainer_state": self._progress,
        }
        reply = self.call(request, count)
        scores = self._sandbox.functions if self._sandbox else {}
        if reply.error or any(len(scores.get(name, [])) != count for name in self._functions):
            replies = [replace(reply, error=reply.error or "The grader wrote over its reply.", output="")] * count
        else:
            replies = [self._sum({name: scores[name][index] for name in self._functions}) for index in range(count)]
        return [replace(replies[0], output=reply.output), *replies[1:]]

    def _sum(self, scores: dict[str, float | None]) -> Reply:
        """Return the weighted sum of the reward functions' scores for one answer.

        As in TRL, None and NaN count as nothing, and an answer that got only those has no score.
        """
        parts = {name: None if score is None or math.isnan(score) else score for name, score in scores.items()}
        for name, score in parts.items():
            checked = _within_bounds(Reply(score), name)
            if checked.error:
                return checked
        weights = self._grader.weights or [1.0] * len(parts)
        terms = [weight * score for weight, score in zip(weights, parts.values(), strict=True) if score is not None]
        return _within_bounds(Reply(sum(terms) if terms else None, parts=parts), "the sum")

    def _load(self) -> Reply:
        """Start a worker and load the source into it, unless one is running. The reply holds any error."""
        if self._sandbox and self._sandbox.alive:
            return Reply()
        self._sandbox = self._sandboxes.start("grader", self._grader.bundle)
        request = {"source": self._grader.code, "folder": self._sandbox.readable, "functions": self._grader.functions}
        reply = self._sandbox.call(request, LOAD_SECONDS)
        if reply.error:
            self._sandbox.close()
        self._functions = self._grader.functions or list(self._sandbox.functions)
        self._printed_on_load = reply.output
        return reply


def _within_bounds(reply: Reply, function: str) -> Reply:
    """Return the reply, turned into an error if its score is NaN or too large."""
    if reply.value is None or abs(reply.value) <= MAX_SCORE:
        return reply
    error = f"{function} returned {reply.value}; it must return a finite number within ±{MAX_SCORE:g}, or None"
    return replace(reply, value=None, error=error)
