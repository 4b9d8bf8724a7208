"""The two ways in which a trial stops early."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from tunery.engine.faults import is_outside_fault
from tunery.schemas.model_trials import MAX_REASON_CHARACTERS


class FailedError(Exception):
    """The model cannot be used. The message completes a sentence that starts with the model's name."""


class InconclusiveError(Exception):
    """The trial cannot go on, for a reason that says nothing about the model."""


@contextmanager
def failing_as(problem: str) -> Iterator[None]:
    """Turn whatever the block raises into a `FailedError` that states `problem`, unless the machine is at fault."""
    try:
        yield
    except Exception as error:
        if is_outside_fault(error):
            raise InconclusiveError(summary(error)) from error
        traceback.print_exc()
        raise FailedError(f"{problem}: {summary(error)}") from error


def summary(error: Exception) -> str:
    """Return an error's message on one short line. A message that may mean little alone gets the error's type."""
    speaks_for_itself = isinstance(error, ValueError | FailedError | InconclusiveError)
    text = str(error) if speaks_for_itself else f"{type(error).__name__}: {error}"
    return " ".join(text.split())[:MAX_REASON_CHARACTERS].rstrip(".")
