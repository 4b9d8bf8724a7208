"""The process that a grader runs in. It answers one JSON line for each that it reads.

The first line holds its limits, the second the grader's source, and each later one a sample or a group.
"""

import json
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tunery.graders.sandbox import loading

MAX_ERROR_CHARACTERS = 4000


def main(reply_descriptor: int, code: Any = None) -> None:
    """`code` has `load` and `run`, as a grader's has."""
    with os.fdopen(os.dup(0), "rb") as requests, os.fdopen(reply_descriptor, "w", buffering=1) as replies:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

        def answer(action: Callable[[Any], object]) -> None:
            if not (line := requests.readline()):
                os._exit(0)
            try:
                result = action(json.loads(line))
                reply = {
                    "functions" if isinstance(result, dict) else "text" if isinstance(result, str) else "value": result
                }
            except BaseException as error:
                reply = {"error": _describe(error)}
            replies.write(json.dumps(reply) + "\n")

        code = code or loading.Loaded()
        answer(_restrict)
        answer(lambda request: code.load(request) if isinstance(request, str) else code.load(**request))
        while True:
            answer(code.run)


def _restrict(limits: dict[str, Any] | None) -> None:
    if limits is not None:
        from tunery.graders.sandbox.confine import confine

        confine(Path.cwd(), **limits)


def _describe(error: BaseException) -> str:
    """The traceback from the grader's first frame on."""
    frames = error.__traceback__
    while frames and Path(frames.tb_frame.f_code.co_filename).is_relative_to(Path(__file__).parents[1]):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).strip()
    if len(text) > MAX_ERROR_CHARACTERS:
        text = f"{text[: MAX_ERROR_CHARACTERS // 2]}\n[...]\n{text[-MAX_ERROR_CHARACTERS // 2 :]}"
    return text.encode(errors="replace").decode()


if __name__ == "__main__":
    main(int(sys.argv[1]))
