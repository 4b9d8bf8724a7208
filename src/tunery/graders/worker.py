"""The process that a grader runs in. It answers one JSON line for each that it reads.

The first line holds its limits, the second the grader's source, and each later one a sample.
"""

import inspect
import json
import linecache
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

FILENAME = "grader.py"
MAX_ERROR_CHARACTERS = 4000


def main(reply_descriptor: int) -> None:
    with os.fdopen(os.dup(0), "rb") as requests, os.fdopen(reply_descriptor, "w", buffering=1) as replies:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

        def answer(action: Callable[[Any], object]) -> None:
            if not (line := requests.readline()):
                os._exit(0)
            try:
                reply = {"value": action(json.loads(line))}
            except BaseException as error:
                reply = {"error": _describe(error)}
            replies.write(json.dumps(reply) + "\n")

        module = sys.modules["grader"] = ModuleType("grader")
        answer(_restrict)
        answer(lambda source: _load(source, module))
        while True:
            answer(lambda request: _number(module.grade(request["sample"], request["item"])))


def _restrict(limits: dict[str, int] | None) -> None:
    if limits is not None:
        from tunery.graders.confine import confine

        confine(Path.cwd(), **limits)


def _load(source: str, module: ModuleType) -> None:
    linecache.cache[FILENAME] = (len(source), None, source.splitlines(keepends=True), FILENAME)
    exec(compile(source, FILENAME, "exec"), module.__dict__)
    grade = getattr(module, "grade", None)
    if not callable(grade) or inspect.iscoroutinefunction(grade):
        raise TypeError("the source must define a plain function: def grade(sample, item)")
    try:
        inspect.signature(grade).bind({}, {})
    except TypeError:
        raise TypeError("grade must take two arguments: def grade(sample, item)") from None


def _number(score: Any) -> float | None:
    if score is None:
        return None
    if isinstance(score, str) or not hasattr(score, "__float__"):
        raise TypeError(f"grade returned a {type(score).__name__}; it must return a number or None")
    return float(score)


def _describe(error: BaseException) -> str:
    """The traceback from the grader's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).strip()
    if len(text) > MAX_ERROR_CHARACTERS:
        text = f"{text[: MAX_ERROR_CHARACTERS // 2]}\n[...]\n{text[-MAX_ERROR_CHARACTERS // 2 :]}"
    return text.encode(errors="replace").decode()


if __name__ == "__main__":
    main(int(sys.argv[1]))
