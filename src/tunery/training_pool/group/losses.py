"""Describes the loss of one of a replica's processes, for the operator and for the control plane."""

import os
import re
import signal
from contextlib import suppress
from typing import NoReturn

import psutil
from torch import AcceleratorError, OutOfMemoryError
from torch.distributed import DistError

from tunery.engine.card import GpuUnavailableError
from tunery.engine.faults import result_of, summary
from tunery.learner.distributed import RankLostError
from tunery.schemas.attempts import PEER_LOST_STATUS, Result
from tunery.schemas.base import Input
from tunery.schemas.pool_layouts import PoolGpus, PoolLayout

# One loss breaks the connections of every other process. Each waits this long to hear of the true cause.
GRACE_SECONDS = 3.0
_NCCL_ERROR = re.compile(r"nccl(?!RemoteError)[A-Z]\w+(?=:)")  # as torch quotes one. A remote error means a lost peer


class Loss(Input):
    """Why the replica cannot go on."""

    message: str  # one line that names the process and the cause
    node: int | None  # where the cause lies. None if only its effect is known, which is a broken connection
    result: Result | None = None  # for the control plane, if the cause has a bearing on retries


def name_of(process: int, gpus: PoolGpus, layout: PoolLayout | None) -> str:
    """Return what the operator calls the process that has this GPU. It has a rank only once there is a layout."""
    node = process // gpus.per_node
    if not layout or process >= layout.learner_ranks:
        return f"Node {node}"
    return f"Rank {process} on node {node}" if gpus.nodes > 1 else f"Rank {process}"


def loss_by_error(error: Exception, name: str, node: int) -> Loss:
    """Return the loss that an exception in the named process amounts to."""
    cause: BaseException = error
    while isinstance(cause, RankLostError) and (earlier := cause.__cause__ or cause.__context__):
        cause = earlier
    if isinstance(cause, AcceleratorError | OutOfMemoryError):
        error = cause  # its own GPU failed, perhaps while the other ranks waited for it
    if isinstance(error, RankLostError | DistError):
        # Tenants may read these, and the error's own words hold addresses. Its traceback is in the log.
        if nccl_error := _NCCL_ERROR.search(str(cause)):
            advice = "With NCCL_DEBUG=INFO, the replica's log tells the operator why."
            return Loss(message=f"{name} could not reach the other GPUs ({nccl_error[0]}). {advice}", node=None)
        return Loss(message=f"{name} lost its connection to another of the replica's processes.", node=None)
    result = Result(error=error.job_error()) if isinstance(error, GpuUnavailableError) else result_of(error)
    message = f"{name} failed: {summary(error)}"
    if result and result.crash:
        result.crash.message = message
    return Loss(message=message, node=node, result=result)


def loss_by_exit(status: int, name: str, node: int) -> Loss:
    """Return the loss of a process that ended without saying why. `status` is as `subprocess` gives it."""
    if status >= 0:
        return Loss(message=f"{name} exited with status {status}.", node=node)
    hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
    return Loss(message=f"{name} was killed by signal {-status}{hint}.", node=node)


def exit_with(loss: Loss, node: int) -> NoReturn:
    """End a node's first process, and all that it has started.

    The control plane takes the last line of the output for the reason, so no other thread or process may write after.
    """
    try:
        output = os.dup(2)
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)
        os.write(output, f"\n{loss.message}\n".encode())
    finally:
        os._exit(1 if loss.node == node else PEER_LOST_STATUS)
