"""The `python` grader: `grade(sample, item)` or TRL's reward functions, run in the sandbox."""

import ast
import math
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from tunery.graders.sandbox.process import Sandbox
from tunery.graders.sandbox.scratch import remove_tree
from tunery.graders.types import Answer, Reply, Scorer
from tunery.schemas.base import InvalidInputError
from tunery.schemas.graders import PythonGrader, Source
from tunery.schemas.hyperparameters import MAX_SCORE

LOAD_SECONDS = 30.0
# TRL fills these arguments itself, whatever a dataset's columns are called.
_NOT_COLUMNS = {"prompt", "completion", "log_extra", "log_metric"}


def check_syntax(grader: Source, noun: str = "grader") -> None:
    """Parse the source, and run none of it."""
    try:
        ast.parse(grader.code)
    except SyntaxError as error:
        where = f", line {error.lineno}" if error.lineno else ""
        text = f": {error.text.strip()[:200]}" if error.text else ""
        raise InvalidInputError(f"{noun}{where}: syntax error ({error.msg}){text}", f"{noun}.source") from None
    except ValueError as error:  # a null byte, before Python 3.11.4
        raise InvalidInputError(f"{noun}: syntax error ({error})", f"{noun}.source") from None
    except (RecursionError, MemoryError):
        raise InvalidInputError(f"{noun}: nested too deeply for Python to parse", f"{noun}.source") from None


def unpacked(bundle: Path, parent: Path) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="bundle-", dir=parent)).resolve()
    with zipfile.ZipFile(bundle) as archive:
        archive.extractall(folder)
    return folder


class Grader(Scorer):
    """Scores answers in a warm worker, which is replaced whenever it has to be killed."""

    def __init__(
        self,
        grader: PythonGrader,
        timeout: float,
        parent: Path,
        confined: bool,
        bundle: Path | None = None,
        progress: dict[str, int] | None = None,
    ) -> None:
        """`progress` is what TRL's functions get as `trainer_state`. Its owner keeps it up to date."""
        self._grader = grader
        self._timeout = timeout
        self._parent = parent
        self._confined = confined
        self._progress = {"global_step": 0, "max_steps": 1} if progress is None else progress
        self._sandbox: Sandbox | None = None
        self._functions: list[str] = []
        self._printed_on_load = ""
        self._folder = unpacked(bundle, parent) if bundle else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._sandbox:
            self._sandbox.close()
        if self._folder:
            remove_tree(self._folder)

    def check(self) -> None:
        """Run the source's top level, which shows a missing import or a missing `grade`."""
        if error := self._load().error:
            raise InvalidInputError(f"The grader could not be loaded:\n{error}", "grader.source")

    def grade(self, answer: str, item: dict[str, Any], finish_reason: str = "stop", reasoning: str = "") -> Reply:
        return self.score([Answer(answer, finish_reason, reasoning)], item)[0]

    def score(self, answers: Sequence[Answer], item: dict[str, Any]) -> list[Reply]:
        if (loaded := self._load()).error:
            return [loaded] * len(answers)
        if self._functions:
            return self._score_as_trl(answers, item)
        return [_within_bounds(self.call({"sample": answer.sample, "item": item}), "grade") for answer in answers]

    def call(self, request: dict[str, Any], samples: int = 1) -> Reply:
        if (loaded := self._load()).error or not self._sandbox:
            return loaded
        reply = self._sandbox.call(request, self._timeout * samples)
        reply, self._printed_on_load = replace(reply, output=self._printed_on_load + reply.output), ""
        return reply

    def _score_as_trl(self, answers: Sequence[Answer], item: dict[str, Any]) -> list[Reply]:
        """Completions are text where the row's prompt is text, and conversations where it is one."""
        prompt, count = item.get("prompt", item.get("messages", [])), len(answers)
        request = {name: [value] * count for name, value in item.items() if name not in _NOT_COLUMNS} | {
            "prompts": [prompt] * count,
            "completions": [
                a.text if isinstance(prompt, str) else a.turns or [a.sample["choices"][0]["message"]] for a in answers
            ],
            "completion_ids": [list(answer.token_ids) for answer in answers],
        }
        whole = self.call({**request, "trainer_state": self._progress}, count)
        scores = self._sandbox.functions if self._sandbox else {}
        if whole.error or any(len(scores.get(name, [])) != count for name in self._functions):
            failure = replace(whole, error=whole.error or "The grader wrote over its reply.")
            return [failure, *[replace(failure, output="")] * (count - 1)]
        replies = [self._sum({name: scores[name][at] for name in self._functions}) for at in range(count)]
        return [replace(replies[0], output=whole.output), *replies[1:]]

    def _sum(self, scores: dict[str, float | None]) -> Reply:
        """As TRL does: None and NaN count as nothing, and a sample that has only those is left out."""
        parts = {name: None if score is None or math.isnan(score) else score for name, score in scores.items()}
        for name, score in parts.items():
            if (checked := _within_bounds(Reply(score), name)).error:
                return checked
        weights = self._grader.weights or [1.0] * len(parts)
        terms = [weight * score for weight, score in zip(weights, parts.values(), strict=True) if score is not None]
        return _within_bounds(Reply(sum(terms) if terms else None, parts=parts), "the sum")

    def _load(self) -> Reply:
        if self._sandbox and self._sandbox.alive:
            return Reply()
        self._sandbox = Sandbox(self._parent, self._confined, self._folder)
        request = {"source": self._grader.code, "folder": self._folder, "functions": self._grader.functions}
        reply = self._sandbox.call(request, LOAD_SECONDS)
        if reply.error:
            self._sandbox.close()
        self._functions = self._grader.functions or list(self._sandbox.functions)
        self._printed_on_load = reply.output
        return reply


def _within_bounds(reply: Reply, function: str) -> Reply:
    if reply.value is None or abs(reply.value) <= MAX_SCORE:
        return reply
    error = f"{function} returned {reply.value}; it must return a finite number within ±{MAX_SCORE:g}, or None"
    return replace(reply, value=None, error=error)
