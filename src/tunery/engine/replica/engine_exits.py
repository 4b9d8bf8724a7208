"""Explains why an engine exited while it was starting, from the last lines that it printed."""

import re
from collections.abc import Sequence

from tunery.engine.faults import OUTSIDE_WORDS, CannotLoadError, printable
from tunery.schemas.attempts import ENGINE_FAILED, Crash, Result
from tunery.schemas.jobs import JobError

# The last line of a traceback, after whatever vLLM's logger puts before it.
_EXCEPTION = re.compile(r"\b\w*(Error|Exception): .+")
_PROGRAMMING_ERROR = re.compile(r"(Assertion|Attribute|Index|Key|Name|NotImplemented|Type)Error: ")
# What vLLM says of a model or a command line that it will never accept.
_VLLM_REFUSAL = re.compile(
    r"Model architectures .{,200} are not supported|Model architecture \S+ was supported in vLLM until"
    r"|Transformers does not recognize this architecture|does not support LoRA|Unknown quantization method"
    r"|There is no module or parameter named|Following weights were not initialized from checkpoint"
    r"|is not supported for the current GPU|unrecognized arguments: |invalid choice: "
)


def explain_exit(status: int, output: Sequence[str]) -> tuple[str, Result | None]:
    """Return why the engine exited, and the result to report unless its replica should simply be replaced."""
    lines = [printable(line) for line in output if "WARNING" not in line]
    exceptions = [match[0][:500] for match in map(_EXCEPTION.search, lines) if match]
    if status < 0 or not lines:  # a negative status is a signal's, as when memory runs out
        return f"The engine exited with status {status}.", None
    # The embedded engine's refusal comes last, after the library's error that vLLM would also print.
    if refusal := next(filter(None, map(_refusal_in, reversed(lines))), None):
        return refusal, Result(error=JobError(code=ENGINE_FAILED, message=refusal))
    # Each of vLLM's processes prints an exception of its own, and the first is the cause of the others.
    cause = exceptions[0] if exceptions else lines[-1].strip()[:500]
    message = f"The engine exited with status {status}: {cause}"
    if _PROGRAMMING_ERROR.match(cause) and not any(map(OUTSIDE_WORDS.search, exceptions)):
        return message, Result(crash=Crash(place=cause, message=cause, traceback="".join(lines)[-4000:]))
    return message, None


def _refusal_in(line: str) -> str | None:
    """Return the message for an engine's refusal of its model, if the line holds one."""
    if message := line.partition(f"{CannotLoadError.__name__}: ")[2]:  # from the embedded engine
        return message.strip()
    if _VLLM_REFUSAL.search(line) and (match := re.search(r"(?:Error:|error[:,]) (.+)", line)):
        return f"vLLM cannot serve this model: {match[1].partition('Supported architectures')[0].strip():.400}"
    return None
