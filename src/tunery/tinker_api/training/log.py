"""A model's log of operations, which run one at a time in the order of their numbers.

An operation that changed the adapter stays in the log until a stored state covers it, so that a new runner can replay
it. A state has no gradient, so it covers only the operations up to the last step. Every function here works inside its
caller's transaction.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic_core import to_json
from sqlalchemy import delete, func
from sqlmodel import Session, col, select

from tunery.core import record_sizes
from tunery.core.errors import ApiError
from tunery.schemas.pool_operations import Load
from tunery.tinker_api.checkpoints import retention
from tunery.tinker_api.futures import service as futures
from tunery.tinker_api.training.tables import ModelRow, OperationContentRow, OperationRow
from tunery.trainer_jobs.jobs.references import set_holds
from tunery.trainer_jobs.jobs.tables import JobRow

# "refused" only marks the place of a request that was refused, so that the later ones do not wait for it.
Kind = Literal["forward", "forward_backward", "optim_step", "save_state", "save_for_sampler", "load", "refused"]

MB = 1024 * 1024
MAX_PENDING = 1000
MAX_PENDING_BYTES = 128 * MB
MAX_GRADIENT_BYTES = 512 * MB  # of the `forward_backward` requests between two steps


@dataclass(frozen=True)
class Log:
    session: Session
    model: ModelRow
    job: JobRow

    def future_id(self, number: int) -> str:
        return future_id_of(self.model.id, number)

    def get(self, number: int) -> OperationRow | None:
        return self.session.get(OperationRow, (self.job.id, number))

    def pending(self) -> Sequence[OperationRow]:
        """Return the operations that have yet to run, in order."""
        query = select(OperationRow).where(OperationRow.job_id == self.job.id, self._is_pending)
        return self.session.exec(query.order_by(col(OperationRow.number))).all()

    def pending_totals(self) -> tuple[int, int]:
        """Return how many operations have yet to run, and their bytes."""
        query = select(func.count(), func.sum(OperationRow.size))
        count, size = self.session.exec(query.where(OperationRow.job_id == self.job.id, self._is_pending)).one()
        return count, int(size or 0)

    def require_room(self, number: int, kind: Kind, size: int) -> None:
        """Raise unless the log has room for an operation. There is always room for the one that the others wait for."""
        count, pending_bytes = self.pending_totals()
        if number != self.model.next_number and (count >= MAX_PENDING or pending_bytes + size > MAX_PENDING_BYTES):
            message = "The model has too many requests waiting. Try again when some have finished."
            raise ApiError(429, message, code="rate_limit_exceeded", retry_after=1)
        if kind == "forward_backward" and self._gradient_bytes() + size > MAX_GRADIENT_BYTES:
            limit = f"{MAX_GRADIENT_BYTES // MB} MB"
            raise ApiError(400, f"The data since the last optim_step would pass {limit}. Call optim_step first.")

    def add(self, number: int, kind: Kind, content: str = "", details: dict[str, Any] | None = None) -> None:
        size = record_sizes.ROW_BYTES + len(content) + len(to_json(details))
        self.session.add(OperationRow(job_id=self.job.id, number=number, kind=kind, details=details or {}, size=size))
        self.session.add(OperationContentRow(job_id=self.job.id, number=number, content=content))
        record_sizes.add(self.session, "jobs", self.job, size)
        self.model.requested_at = self.model.active_at = time.time()
        self._go_on_from(self.model.next_number)
        if kind == "load":
            self._hold_states()

    def entry_after(self, number: int) -> str | None:
        """Return the `Entry`, in JSON, that a runner takes after the one with this number. There may be none yet."""
        model = self.model
        if model.resume_state_id and number < model.resume_number:
            load = Load(with_optimizer=model.resume_with_optimizer).model_dump_json()
            return _entry(model.resume_number, True, model.resume_state_id, load)
        ready = col(OperationRow.number).between(number + 1, model.next_number)
        query = select(OperationRow).where(OperationRow.job_id == self.job.id, ready)
        row = self.session.exec(query.order_by(col(OperationRow.number)).limit(1)).first()
        if not row:
            return None
        content = self.session.get_one(OperationContentRow, (row.job_id, row.number)).content
        return _entry(row.number, row.number < model.next_number, row.details.get("state_id"), content)

    def end(self, row: OperationRow, succeeded: bool) -> None:
        """Move past the operation that has just run, and keep it only if a new runner would have to replay it."""
        number = row.number
        kind = row.kind
        if succeeded and kind in ("optim_step", "load"):
            self.model.stepped_number = number
        if kind == "optim_step" and not succeeded:  # a step that fails has still cleared the gradient
            self._delete(col(OperationRow.number).between(self.model.stepped_number + 1, number))
        elif not (succeeded and kind in ("forward_backward", "optim_step")):
            self._delete(col(OperationRow.number) == number)
        self.model.active_at = time.time()
        self._go_on_from(number + 1)
        # While steps are unsaved, a result restores no retries, or a crash at each checkpoint would repeat for ever.
        to_replay = select(OperationRow.number).where(OperationRow.job_id == self.job.id, OperationRow.number <= number)
        if self.session.exec(to_replay.limit(1)).first() is None:
            self.job.restore_retries()
        if kind == "load":
            self._hold_states()

    def resume_from(self, state_id: str, with_optimizer: bool = True) -> None:
        """Have a new runner start from a state that has the adapter's present weights, and forget what led to them."""
        self.model.resume_state_id = state_id
        self.model.resume_with_optimizer = with_optimizer
        self.model.resume_number = self.model.stepped_number
        self.job.restore_retries()
        self._delete(col(OperationRow.number) <= self.model.stepped_number)
        self._hold_states()

    def skip_gap(self) -> None:
        """Stop waiting for the requests that are missing before the first one that has arrived."""
        if pending := self.pending():
            self._go_on_from(pending[0].number)

    def fail_pending(self, message: str) -> None:
        """Fail every operation that has yet to run."""
        pending = self.pending()
        for row in pending:
            futures.fail(self.session, self.future_id(row.number), message)
        if pending:
            after_them = pending[-1].number + 1
            self._delete(self._is_pending)
            self.model.next_number = after_them
            self._hold_states()

    def clear(self) -> None:
        """Forget the operations of a model that will run no more, and let go of the states that it needed."""
        self._delete(col(OperationRow.number) >= 0)
        self.model.resume_state_id = None
        self._hold_states()

    @property
    def _is_pending(self) -> Any:
        return col(OperationRow.number) >= self.model.next_number

    def _gradient_bytes(self) -> int:
        """Return the bytes of the `forward_backward` requests after the last step, whether or not that has run."""
        of_job = OperationRow.job_id == self.job.id
        last_step = select(func.max(OperationRow.number)).where(of_job, OperationRow.kind == "optim_step")
        is_later = OperationRow.number > (self.session.exec(last_step).one() or 0)
        query = select(func.sum(OperationRow.size)).where(of_job, is_later, OperationRow.kind == "forward_backward")
        return int(self.session.exec(query).one() or 0)

    def _go_on_from(self, number: int) -> None:
        """Make the first request from this number on that was not refused the next one to run."""
        while (row := self.get(number)) and row.kind == "refused":
            self._delete(col(OperationRow.number) == number)
            number += 1
        self.model.next_number = number

    def _delete(self, condition: Any) -> None:
        rows = (col(OperationRow.job_id) == self.job.id) & condition
        size = self.session.exec(select(func.sum(OperationRow.size)).where(rows)).one()
        if not size:
            return
        is_theirs = col(OperationContentRow.number).in_(select(OperationRow.number).where(rows))
        self.session.exec(delete(OperationContentRow).where(col(OperationContentRow.job_id) == self.job.id, is_theirs))
        self.session.exec(delete(OperationRow).where(rows))
        if not self.job.deleted_at:  # a deleted job's total has been forgotten
            record_sizes.add(self.session, "jobs", self.job, -int(size))

    def _hold_states(self) -> None:
        """Keep the state that a new runner starts from, and those that wait to be loaded, even if they are deleted."""
        needed = [self.model.resume_state_id, *(row.details.get("state_id") for row in self.pending())]
        set_holds(self.session, self.job.id, () if self.job.finished_at else filter(None, needed))
        retention.delete_unneeded_states(self.session, self.job.tenant_id)


def future_id_of(model_id: str, number: int) -> str:
    """Return the id of an operation's future. `models.reason_to_wait` finds the model from it."""
    return f"{model_id}:{number}"


def log_of(session: Session, model: ModelRow) -> Log:
    return Log(session, model, session.get_one(JobRow, model.job_id))


def _entry(number: int, replay: bool, folder: str | None, operation: str) -> str:
    """Write an `Entry` around an operation's JSON, which is too large to parse for that."""
    fields = to_json({"number": number, "replay": replay, "folder": folder}).decode()
    return f'{fields[:-1]},"operation":{operation}}}'
