"""Sorts the exceptions that end a workload by whether another attempt could end differently.

- A refusal by the control plane, or a model, adapter or template that cannot be used, is an error. It is not retried.
- A fault of the machine, the network or the storage is retried, up to the operator's limit.
- Any other exception is a crash. It is retried, unless the last crash was at the same place.
"""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
import httpx

from tunery.engine.attempt import Attempt, RefusedError
from tunery.schemas.attempts import BASE_MODEL_FAILED, DATA_DAMAGED, INVALID_ADAPTER, REFUSED, Crash, Result
from tunery.schemas.jobs import JobError

_OUTSIDE_TYPES = (OSError, MemoryError, EOFError, httpx.HTTPError, aiohttp.ClientError)
# Native libraries have no exception types for a failed allocation, a failed read or write, or a faulty GPU.
_NATIVE_TYPES = ("Exception", "SafetensorError")  # those of tokenizers and safetensors. torch raises RuntimeError
OUTSIDE_WORDS = re.compile(
    r"(?i)memory|alloc|new thread"
    r"|mmap|os ?error|unable to (open|stat) (the )?file|iostream error|file (read|write) failed"
    r"|cuda (unknown )?error|(cuda|nvidia) driver|no cuda gpus|cudaGetDeviceCount|\[cuda\]|cu(blas|dnn)_status|nccl"
)
_PASSING_STATUSES = (408, 425, 429, 499)
_PACKAGE = str(Path(__file__).parents[1])


class CannotLoadError(ValueError):
    """A model or an adapter cannot be loaded, on any machine. The message is for the tenant."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


@contextmanager
def loading_model() -> Iterator[None]:
    """Turn what a library raises while it loads the base model or its tokenizer into `CannotLoadError`."""
    try:
        yield
    except Exception as error:
        if is_outside_fault(error) or type(error).__module__.startswith("tunery."):
            raise
        raise CannotLoadError(BASE_MODEL_FAILED, f"The base model cannot be loaded: {summary(error)}") from error


def adapter_mismatch(tensors: list[str]) -> CannotLoadError:
    """Return the error for an adapter with tensors that belong to no linear layer of the loaded model."""
    problem = f"no linear layer takes its tensor {min(tensors)!r:.200}" if tensors else "it changes no layer"
    return CannotLoadError(INVALID_ADAPTER, f"The adapter does not fit the model: {problem}.")


def is_outside_fault(error: BaseException) -> bool:
    """Return whether the machine, the network or the storage caused the exception, or one that it was raised from."""
    if isinstance(error, _OUTSIDE_TYPES):
        return True
    if isinstance(error, RefusedError):  # an upload that the blob store has damaged may arrive whole next time
        return error.status in _PASSING_STATUSES or error.detail.code == DATA_DAMAGED
    is_native = isinstance(error, RuntimeError) or type(error).__name__ in _NATIVE_TYPES
    if is_native and OUTSIDE_WORDS.search(str(error)):
        return True
    cause = error.__cause__ or error.__context__
    return cause is not None and is_outside_fault(cause)


def result_of(error: Exception) -> Result | None:
    """Return the result that reports an exception, or None if the workload should just exit and be retried."""
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, CannotLoadError):
        return Result(error=JobError(code=error.code, message=str(error)))
    if is_outside_fault(error):
        return None
    if isinstance(error, RefusedError) and error.by_control_plane:
        message = f"The server refused what the workload sent to `{error.route}`: {error.detail.message}"
        return Result(error=JobError(code=REFUSED, message=message))
    if any(frame.filename == "<template>" for frame in frames):  # Jinja's name for a template's own lines
        message = f"The base model's chat template failed: {summary(error)}"
        return Result(error=JobError(code=BASE_MODEL_FAILED, message=message))
    ours = [frame for frame in frames if frame.filename.startswith(_PACKAGE)]
    lines = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in ours[-1:] + frames[-1:]]
    text = "".join(traceback.format_exception(error))
    place = " ".join([type(error).__name__, *lines])
    return Result(crash=Crash(place=place, message=summary(error), traceback=printable(text)[-4000:]))


@contextmanager
def reporting(attempt: Attempt) -> Iterator[None]:
    """Tell the control plane what an exception means for a retry, and then let the exception end the process."""
    try:
        yield
    except Exception as error:
        report(attempt, result_of(error))
        raise


def report(attempt: Attempt, result: Result | None) -> None:
    """Post the result of a workload that is about to exit with a failure, if it has one."""
    if result:
        with suppress(RefusedError):  # by a server of the previous release, which then sees the process exit
            attempt.post("result", result)


def summary(error: BaseException) -> str:
    """Return an exception's type and message as one short line."""
    return printable(" ".join(f"{type(error).__name__}: {error}".split()))[:500]


def printable(text: str) -> str:
    """Return text that JSON and the database can hold. An exception's message may quote any bytes."""
    return text.encode(errors="replace").decode().replace("\0", "")
