"""The `python` grader: `grade(sample, item)`, run in the sandbox."""

import ast
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from pydantic_core import from_json

from tunery.graders.sandbox import Reply, Sandbox
from tunery.schemas.base import InvalidInputError
from tunery.schemas.graders import PythonGrader
from tunery.schemas.hyperparameters import MAX_SCORE

LOAD_SECONDS = 30.0


def check_syntax(grader: PythonGrader) -> None:
    """Parse the source, and run none of it."""
    try:
        ast.parse(_source(grader))
    except SyntaxError as error:
        where = f", line {error.lineno}" if error.lineno else ""
        text = f": {error.text.strip()[:200]}" if error.text else ""
        raise InvalidInputError(f"grader{where}: syntax error ({error.msg}){text}", "grader.source") from None
    except (RecursionError, MemoryError, ValueError):
        raise InvalidInputError("grader: nested too deeply for Python to parse", "grader.source") from None


class Grader:
    """Scores answers in a warm worker, which is replaced whenever it has to be killed."""

    def __init__(self, grader: PythonGrader, timeout: float, parent: Path, confined: bool) -> None:
        self._source = _source(grader)
        self._timeout = timeout
        self._parent = parent
        self._confined = confined
        self._sandbox: Sandbox | None = None
        self._printed_on_load = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._sandbox:
            self._sandbox.close()

    def check(self) -> None:
        """Run the source's top level, which shows a missing import or a missing `grade`."""
        if error := self._load().error:
            raise InvalidInputError(f"The grader could not be loaded:\n{error}", "grader.source")

    def grade(self, answer: str, item: dict[str, Any], finish_reason: str = "stop", reasoning: str = "") -> Reply:
        """The reply holds a usable score, or None for "does not apply", or an error."""
        loaded = self._load()
        if loaded.error or not self._sandbox:
            return loaded
        reply = self._sandbox.call({"sample": _sample(answer, finish_reason, reasoning), "item": item}, self._timeout)
        reply, self._printed_on_load = replace(reply, output=self._printed_on_load + reply.output), ""
        if reply.value is not None and not abs(reply.value) <= MAX_SCORE:
            error = f"grade returned {reply.value}; it must return a finite number within ±{MAX_SCORE:g}, or None"
            return replace(reply, value=None, error=error)
        return reply

    def _load(self) -> Reply:
        if self._sandbox and self._sandbox.alive:
            return Reply()
        self._sandbox = Sandbox(self._parent, self._confined)
        reply = self._sandbox.call(self._source, LOAD_SECONDS)
        if reply.error:
            self._sandbox.close()
        self._printed_on_load = reply.output
        return reply


def _source(grader: PythonGrader) -> str:
    # A client that reads a Windows editor's file as plain UTF-8 sends its byte-order mark along.
    return grader.source.removeprefix("\ufeff")


def _sample(answer: str, finish_reason: str, reasoning: str) -> dict[str, Any]:
    try:
        parsed = from_json(answer, allow_inf_nan=False)
    except ValueError:
        parsed = None
    message = {"role": "assistant", "content": answer, **({"reasoning": reasoning} if reasoning else {})}
    return {
        "output_text": answer,
        "output_json": parsed,
        "output_tools": [],
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
    }
