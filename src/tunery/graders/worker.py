"""The worker process that a tenant's grader runs in. `sandbox.process` starts it and is the other end of its pipes.

The worker reads JSON lines from standard input, and answers each with one line on the reply pipe. The first request
holds the limits to confine itself with, the second the grader's source, and each later one a sample or a group of them.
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
    """Answer requests until the input closes. `code` has `load` and `run` methods, and by default runs a grader."""
    with os.fdopen(os.dup(0), "rb") as requests, os.fdopen(reply_descriptor, "w", buffering=1) as replies:
        # The tenant's code gets an empty standard input, so that reading it does not consume requests.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

        def answer(action: Callable[[Any], object]) -> None:
            line = requests.readline()
            if not line:
                os._exit(0)
            try:
                result = action(json.loads(line))
                if isinstance(result, dict):
                    reply: dict[str, object] = {"functions": result}
                else:
                    reply = {"text" if isinstance(result, str) else "value": result}
            except BaseException as error:
                reply = {"error": _describe(error)}
            replies.write(json.dumps(reply) + "\n")

        code = code or loading.GraderCode()
        answer(_restrict)
        answer(lambda request: code.load(request) if isinstance(request, str) else code.load(**request))
        while True:
            answer(code.run)


def _restrict(limits: dict[str, Any] | None) -> None:
    if limits is not None:
        from tunery.graders.sandbox.confine import confine

        confine(Path.cwd(), **limits)


def _describe(error: BaseException) -> str:
    """Format the error's traceback, leaving out Tunery's own frames above the tenant's code."""
    frames = error.__traceback__
    while frames and Path(frames.tb_frame.f_code.co_filename).is_relative_to(Path(__file__).parents[1]):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).strip()
    if len(text) > MAX_ERROR_CHARACTERS:
        text = f"{text[: MAX_ERROR_CHARACTERS // 2]}\n[...]\n{text[-MAX_ERROR_CHARACTERS // 2 :]}"
    return text.encode(errors="replace").decode()


if __name__ == "__main__":
    main(int(sys.argv[1]))
