"""Runs one request's checks of text for the server, moving to a child process once they add up to much text.

The checks are Tunery's own code, so the process needs no confinement and stays on the server's machine. It is there
because a long check would hold the interpreter's lock that all requests share, and could not be stopped.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_json

from tunery.graders.builtin import TextCheck, check_text
from tunery.graders.python import PythonScorer
from tunery.graders.sandbox.local import LocalSandboxes
from tunery.graders.types import Reply
from tunery.schemas.graders import PythonGrader

# The slowest check of this much text takes about a twentieth of a second.
MAX_BYTES_IN_PROCESS = 10_000
TIMEOUT_SECONDS = 120.0
_PROGRAM = PythonGrader(type="python", source=f"from {__name__} import grade")
_parser: TypeAdapter[TextCheck] = TypeAdapter(TextCheck)


class TextProcess:
    """One request's `Host.check_text`. Its process works in `folder`, and `watch` is as for a `Sandbox`."""

    def __init__(self, folder: Path, watch: Callable[[int], None]) -> None:
        sandboxes = LocalSandboxes(folder, confined=lambda: False, watch=watch)
        self._worker = PythonScorer(_PROGRAM, TIMEOUT_SECONDS, sandboxes)
        self._checked_bytes = 0

    def check_text(self, grader: TextCheck, names: dict[str, Any]) -> Reply:
        definition = grader.model_dump_json()
        if self._checked_bytes <= MAX_BYTES_IN_PROCESS:
            # Each variable of a template may stand for the whole of the answer or the row.
            self._checked_bytes += len(definition.encode()) + definition.count("{{") * len(to_json(names))
        if self._checked_bytes <= MAX_BYTES_IN_PROCESS:
            return check_text(grader, names)
        reply = self._worker.call({"sample": definition, "item": names})
        if reply.error:
            return replace(reply, error_kind="other_error", output="")
        if reply.value is None:
            return Reply(error=reply.output, error_kind="invalid_variable_error")
        return Reply(reply.value)

    def close(self) -> None:
        self._worker.close()


def grade(definition: str, names: dict[str, Any]) -> float | None:
    """Run one check in the child process. If a template cannot be filled in, print why and return None."""
    reply = check_text(_parser.validate_json(definition), names)
    print(reply.error or "", end="")
    return reply.value
