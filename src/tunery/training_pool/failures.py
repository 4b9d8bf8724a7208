"""Sorts an operation's exceptions into those that fail only that operation, and those that end the whole replica."""

import logging
import os
import re
import traceback
from typing import NoReturn

import torch
from safetensors import SafetensorError

from tunery.engine.faults import CannotLoadError, is_outside_fault, printable
from tunery.memory.budget import DoesNotFitError
from tunery.schemas.base import InvalidInputError
from tunery.schemas.pool_operations import Failure
from tunery.training_pool.turns import AbandonedError

log = logging.getLogger(__name__)

# torch has an exception type only for its own allocator on a GPU. A GPU still works after any of these.
_OUT_OF_MEMORY = re.compile("can't allocate memory|std::bad_alloc|CUDA error: out of memory|CUBLAS_STATUS_ALLOC_FAILED")


def failure_of(error: Exception) -> Failure | None:
    """Return what to tell the operation's caller, or None if the machine has failed and the replica cannot go on."""
    if isinstance(error, AbandonedError):
        return Failure(code="abandoned", message="The operation was abandoned.")
    if isinstance(error, InvalidInputError):
        code = "does_not_fit" if isinstance(error, DoesNotFitError) else "invalid_input"
        return Failure(code=code, message=error.message, param=error.param)
    if isinstance(error, FloatingPointError):
        return Failure(code="not_finite", message=str(error))
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return Failure(code="out_of_memory", message="The training pool ran out of memory.")
    if isinstance(error, CannotLoadError) or (isinstance(error, SafetensorError) and "deserializ" in str(error)):
        return Failure(code="invalid_adapter", message=printable(str(error)))
    log.error("An operation failed", exc_info=error)
    if is_outside_fault(error):
        return None
    return Failure(code="internal_error", message=printable(f"{type(error).__name__}: {error}")[:500])


def end_replica(error: Exception) -> NoReturn:
    """End a replica that has one GPU, after a fault of its machine. The control plane moves its jobs to another."""
    traceback.print_exception(error)
    os._exit(1)
