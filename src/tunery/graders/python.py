"""The `python` grader: a tenant's `grade(sample, item)`, or reward functions for TRL or verl, run in the sandbox."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from pydantic import Field, FiniteFloat, ValidationError

from tunery.graders.reward_functions import arguments
from tunery.graders.reward_functions.calling import MAX_DETAILS
from tunery.graders.reward_functions.finding import Style
from tunery.graders.source_outlines import outlines
from tunery.graders.types import Answer, AnySandbox, Reply, Sandboxes, Scorer
from tunery.schemas.base import InvalidInputError, Untrusted
from tunery.schemas.graders import MAX_PARTS, PythonGrader, Source
from tunery.schemas.hyperparameters import MAX_SCORE

LOAD_SECONDS = 30.0


class _FromWorker(Untrusted):
    """The JSON that a worker replies with. Loading fills `styles`, and scoring a group fills the other fields."""

    styles: dict[str, Style] = Field({}, max_length=MAX_PARTS)
    scores: dict[str, list[float | None]] = {}
    details: dict[str, list[FiniteFloat | None]] = Field({}, max_length=MAX_DETAILS)
    read_token_ids: bool = False


def check_syntax(*sources: Source, noun: str = "grader") -> None:
    """Raise InvalidInputError if a source does not parse. None of it is run. `noun` names it in the message."""
    for outline in outlines([source.code for source in sources]):
        if outline.problem:
            raise InvalidInputError(f"{noun}{outline.problem}", f"{noun}.source")


class PythonScorer(Scorer):
    """Scores answers with a tenant's code, in a worker process that is kept between calls and replaced if killed."""

    def __init__(
        self,
        grader: PythonGrader,
        timeout: float,
        sandboxes: Sandboxes,
        progress: Mapping[str, float] | None = None,
        columns: Collection[str] = (),
    ) -> None:
        """Prepare the grader. Its worker starts on first use.

        `progress` and `columns` are those of `Host`. The caller keeps them up to date.
        """
        self._grader = grader
        self._timeout = timeout
        self._sandboxes = sandboxes
        self._progress = {} if progress is None else progress
        self._columns = columns
        self._sandbox: AnySandbox | None = None
        self._styles: dict[str, Style] = {}  # by reward function; empty if the source has `grade`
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

    def pop_load_output(self) -> str:
        output = self._printed_on_load
        self._printed_on_load = ""
        return output

    def grade(self, answer: str, item: dict[str, Any], finish_reason: str = "stop") -> Reply:
        """Score one answer that is given as text."""
        return self.score([Answer(answer, finish_reason)], item)[0]

    def score(self, answers: Sequence[Answer], item: dict[str, Any]) -> list[Reply]:
        loaded = self._load()
        if loaded.error:
            return [loaded] * len(answers)
        if not self._styles:
            requests = ({"sample": answer.sample, "item": item} for answer in answers)
            return [_within_bounds(self.call(request), "grade") for request in requests]
        if len(answers) < 2 or {*self._styles.values()} == {"verl"}:
            return self._score_singly(answers, item)
        replies = self._score_group(answers, item)
        if not all(reply.error for reply in replies):
            return replies
        # One answer, such as an empty one, must not cost the others the scores that a trial would give them.
        # If none fails alone, the fault is in how the functions handle a group, and must not be hidden.
        alone = self._score_singly(answers, item)
        return alone if any(reply.error for reply in alone) else replies

    def call(self, request: dict[str, Any], samples: int = 1) -> Reply:
        """Send one request to the worker, allowing it the time for `samples` answers."""
        loaded = self._load()
        if loaded.error or not self._sandbox:
            return loaded
        reply = self._sandbox.call(request, self._timeout * samples)
        return replace(reply, output=self.pop_load_output() + reply.output)

    def _score_singly(self, answers: Sequence[Answer], item: dict[str, Any]) -> list[Reply]:
        return [reply for answer in answers for reply in self._score_group([answer], item)]

    def _score_group(self, answers: Sequence[Answer], item: dict[str, Any]) -> list[Reply]:
        """Call the reward functions once for all the answers. What they print goes into the first answer's reply."""
        count = len(answers)
        reply = self.call(arguments.request(answers, item, self._columns, self._progress), count)
        group = _FromWorker() if reply.error else self._last_json()
        columns = [group.scores.get(name, []) for name in self._styles] + list(group.details.values())
        if any(len(column) != count for column in columns):
            failure = replace(reply, error=reply.error or "The grader wrote over its reply.")
            return [failure, *[replace(failure, output="")] * (count - 1)]
        replies = []
        for index, answer in enumerate(answers):
            total = self._sum({name: group.scores[name][index] for name in self._styles})
            details = {name: column[index] for name, column in group.details.items()}
            warnings = (arguments.ESTIMATED_TOKENS,) if group.read_token_ids and not answer.token_ids else ()
            output = "" if index else reply.output
            replies.append(replace(total, parts=total.parts | details, warnings=warnings, output=output))
        return replies

    def _last_json(self) -> _FromWorker:
        """Parse the worker's latest reply. The result is empty if the tenant's code wrote something else there."""
        try:
            return _FromWorker.model_validate_json(self._sandbox.text if self._sandbox else "")
        except ValidationError:
            return _FromWorker()

    def _sum(self, scores: dict[str, float | None]) -> Reply:
        """Return the weighted sum of the reward functions' scores for one answer.

        As in TRL, None and NaN count as nothing, and an answer that got only those has no score.
        """
        parts = {name: None if score is None or math.isnan(score) else score for name, score in scores.items()}
        for name, score in parts.items():
            checked = _within_bounds(Reply(score), name)
            if checked.error:
                return checked
        weights = dict(zip(self._grader.functions or [], self._grader.weights or [], strict=False))
        terms = [weights.get(name, 1.0) * score for name, score in parts.items() if score is not None]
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
        else:
            self._styles = self._last_json().styles
        self._printed_on_load = reply.output
        return reply


def _within_bounds(reply: Reply, function: str) -> Reply:
    """Return the reply, turned into an error if its score is NaN or too large."""
    if reply.value is None or abs(reply.value) <= MAX_SCORE:
        return reply
    error = f"{function} returned {reply.value}; it must return a finite number within ±{MAX_SCORE:g}, or None"
    return replace(reply, value=None, error=error)
