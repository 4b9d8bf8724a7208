"""`WorkloadKind`: everything that differs between one kind of workload and another.

Each feature defines its kinds in its own `workload.py`, and `api/workloads.py` lists them all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any, Generic, NoReturn

from sqlmodel import Session

from tunery.core.attempts import Ending
from tunery.core.errors import ApiError
from tunery.core.leases import Lease, Row, wake
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.schemas.attempts import (
    EngineSpec,
    EvaluationSpec,
    EventReport,
    Heartbeat,
    HeartbeatReply,
    JobSpec,
    Manifest,
    MergeSpec,
    PoolAccess,
    Result,
    TrainingPoolSpec,
)
from tunery.schemas.calls import Call, ModelCall, SessionCall
from tunery.schemas.evaluations import AnswersReport, Contestant
from tunery.schemas.graders import Judge
from tunery.schemas.jobs import MAX_ERROR_CHARACTERS, JobError
from tunery.schemas.models import HARDWARE_PROFILES, HardwareProfile
from tunery.schemas.rollouts import GroupReports
from tunery.schemas.sandbox_pods import SandboxPodSpec

Spec = JobSpec | EngineSpec | MergeSpec | EvaluationSpec | SandboxPodSpec | TrainingPoolSpec


def forbidden(message: str) -> Callable[..., NoReturn]:
    """Return a handler that answers 403, for a request that a kind of workload may not make."""

    def refuse(*_: object) -> NoReturn:
        raise ApiError(403, message)

    return refuse


_TRAINING_ONLY = forbidden("Only a training attempt may write this.")
_POOL_ONLY = forbidden("Only a training pool's replica has a leader.")
_EVALUATION_ONLY = forbidden("Only an evaluation's attempt may write this.")


@dataclass(frozen=True)
class WorkloadKind(Generic[Row]):
    """One kind of workload. `Row` is its owner: the job, deployment, evaluation or pool that it runs for.

    A workload is untrusted, so whatever its kind does not define is refused. A function that takes a `Session` is
    called inside a transaction. A function that takes none opens its own, so it may also use the blob store.
    """

    owner_table: type[Row]
    command: str  # what follows `python -m` to start the workload

    # What the workload reads: its instructions, and the blob key of a named input (None if it has no such input).
    spec: Callable[[Platform, Session, Row, AttemptRow], Spec]
    input_key: Callable[[Session, Row, str], str | None]

    # Called once the workload has been stopped. It must close the attempt with `attempts.closing`, and in that
    # transaction mark the owner as done, failed or due for another attempt.
    on_end: Callable[[Platform, Lease[Row], AttemptRow, Ending], None]

    hardware: Callable[[Session, Row], HardwareProfile] = lambda *_: HARDWARE_PROFILES["cpu"]
    heartbeat_reply: Callable[[Session, Row, AttemptRow, Heartbeat], HeartbeatReply] = lambda *_: HeartbeatReply()
    on_heartbeat: Callable[[Platform, Session, Row, AttemptRow, Heartbeat], None] = lambda *_: None
    # Whether the time up to a heartbeat is billed. By default it is, unless a fault of Tunery's held the workload up.
    is_billable: Callable[[AttemptRow, Heartbeat], bool] = lambda _, beat: not beat.held_up
    # The JSON of the next training step that a tenant has submitted itself, or None if no step is waiting.
    next_step: Callable[[Session, Row], str | None] = _TRAINING_ONLY
    # How the workload calls its training pool, or None while the pool is not ready.
    pool_access: Callable[[Session, AttemptRow], PoolAccess | None] = _TRAINING_ONLY
    # The address at which the workload's nodes meet, or None until they all run.
    leader_host: Callable[[AttemptRow], str | None] = _POOL_ONLY
    # The graders, environments and models that the server will call for the workload.
    call_targets: Callable[[Row], Sequence[object]] = lambda _: ()
    # Whether the workload makes calls for steps that it may then discard. If so, each call's charge records its step.
    works_ahead: Callable[[Row], bool] = lambda _: False

    # What the workload writes. `store_output` takes a step's number, a file's name and the file's content.
    store_output: Callable[[Platform, AttemptRow, int, str, IO[bytes]], None] = _TRAINING_ONLY
    commit_checkpoint: Callable[[Platform, AttemptRow, Manifest], None] = _TRAINING_ONLY
    record_event: Callable[[Platform, Session, Row, AttemptRow, EventReport], None] = _TRAINING_ONLY
    record_rollouts: Callable[[Platform, Session, Row, GroupReports], None] = _TRAINING_ONLY
    record_answers: Callable[[Session, Row, AnswersReport], None] = _EVALUATION_ONLY
    # Raises an `ApiError` if the result must not be recorded.
    check_result: Callable[[Platform, AttemptRow, Result], None] = lambda *_: None

    def owner(self, session: Session, attempt: AttemptRow) -> Row:
        return session.get_one(self.owner_table, attempt.owner_id)

    def may_call(self, owner: Row, call: Call | SessionCall) -> bool:
        """Return whether the call goes to one of the owner's own graders, environments or models."""
        targets = self.call_targets(owner)
        if not isinstance(call, ModelCall):
            return call.service in targets
        models = [(target.model, target.endpoint) for target in targets if isinstance(target, Judge | Contestant)]
        return (call.model, call.endpoint) in models

    def record_result(self, session: Session, attempt: AttemptRow, result: Result) -> None:
        """Store the workload's result and wake its owner's reconciler. Only the first result counts."""
        if attempt.result is None:
            attempt.result = result.model_dump()
        wake(self.owner(session, attempt))


def stored_error(error: JobError) -> dict[str, Any]:
    """Return the error as an owner's row stores it. A workload may have written the message, so it is cut short."""
    return error.model_dump() | {"message": error.message[:MAX_ERROR_CHARACTERS]}
