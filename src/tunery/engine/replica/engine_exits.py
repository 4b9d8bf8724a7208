"""Explains why an engine exited, from the last lines that it printed."""

import re
from collections.abc import Sequence

from tunery.engine.faults import OUTSIDE_WORDS, CannotLoadError
from tunery.schemas.attempts import ENGINE_FAILED, Crash, Result
from tunery.schemas.jobs import JobError

# The last line of a traceback, after whatever vLLM's logger puts before it, or argparse's complaint.
_EXCEPTION = re.compile(r"\b(?P<type>\w*(?:Error|Exception)|(?<=: )error): (?P<message>.+)")
# What vLLM says of a model or a command line that it will never accept.
_VLLM_REFUSAL = re.compile(
    r"Model architectures .{,200} are not supported|Model architecture \S+ was supported in vLLM until"
    r"|Transformers does not recognize this architecture|does not support LoRA|Unknown quantization method"
    r"|There is no module or parameter named|Following weights were not initialized from checkpoint"
    r"|is not supported for the current GPU|unrecognized arguments: |invalid choice: "
)
_PROGRAMMING_ERRORS = (
    "AssertionError",
    "AttributeError",
    "IndexError",
    "KeyError",
    "NameError",
    "NotImplementedError",
    "TypeError",
)


class EngineExitedError(Exception):
    """The engine's process has ended. `result` is what to report, or None if the replica should just be replaced."""

    def __init__(self, status: int, output: Sequence[str], was_ready: bool) -> None:
        # vLLM's processes each print their own exception, and the first is the cause of the others.
        # Those of an engine that was ready may be old, and may quote a tenant's request.
        exception = None if was_ready else next(filter(None, map(_EXCEPTION.search, output)), None)
        cause = f": {exception[0]:.400}" if exception else "."
        super().__init__(f"The engine exited with status {status}{cause}")
        self.result: Result | None = None
        if was_ready or status < 0:  # a signal ended it, as when memory runs out
            return
        if refusal := next(filter(None, map(_refusal_in, output)), None):
            self.result = Result(error=JobError(code=ENGINE_FAILED, message=refusal))
        elif (
            exception
            and exception["type"] in _PROGRAMMING_ERRORS
            and not OUTSIDE_WORDS.search("".join(_exceptions(output)))
        ):
            message = exception[0][:500]
            self.result = Result(crash=Crash(place=message, message=message, traceback="".join(output)[-4000:]))


def _exceptions(output: Sequence[str]) -> list[str]:
    return [match[0] for match in map(_EXCEPTION.search, output) if match]


def _refusal_in(line: str) -> str | None:
    """Return the message for an engine's refusal of its model, if the line holds one."""
    if message := line.partition(f"{CannotLoadError.__name__}: ")[2]:
        return message.strip()
    if _VLLM_REFUSAL.search(line) and "WARNING" not in line:
        reason = re.sub(r"^.*?(Error:|error[:,]) ", "", line).partition("Supported architectures")[0]
        return f"vLLM cannot serve this model: {reason.strip():.400}"
    return None
