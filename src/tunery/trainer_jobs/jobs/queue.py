"""Whose turn it is. Admission and training queue apart, each with a total and a per-tenant limit."""

import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sqlalchemy import delete, func, update
from sqlmodel import Session, col, select

from tunery.core.settings import Settings
from tunery.core.tables import AttemptRow
from tunery.schemas.attempts import AttemptKind
from tunery.trainer_jobs.jobs.tables import JobRow, SlotRow

WAITING_STATUS = {"admit": "validating_files", "train": "queued"}
FOR_CAPACITY = "free capacity"


@dataclass(frozen=True)
class Limits:
    total: int
    per_tenant: int


ADMISSION_LIMITS = Limits(total=2, per_tenant=1)


@dataclass(frozen=True, order=True)
class Contender:
    """A tenant with a job waiting. The least sorts first: fewest running, then longest since its last turn."""

    running: int
    last_turn_at: float
    created_at: float
    job_id: str  # its oldest waiting job
    tenant_id: str


def reason_to_wait(
    job_id: str, tenant_id: str, contenders: Sequence[Contender], running: int, limits: Limits
) -> str | None:
    """What the job waits for, or None if it may start."""
    own = next(contender for contender in contenders if contender.tenant_id == tenant_id)
    if own.running >= limits.per_tenant:
        return f"another of your jobs to finish: a tenant may run {limits.per_tenant} at a time"
    if running >= limits.total:
        return f"{FOR_CAPACITY}: this installation runs {limits.total} at a time, shared fairly between tenants"
    if own.job_id != job_id:
        return "your earlier jobs to start"
    if own != min(contender for contender in contenders if contender.running < limits.per_tenant):
        return "its turn: another tenant has waited longer"
    return None


def take_slot(session: Session, settings: Settings, job: JobRow, kind: AttemptKind) -> str | None:
    """Give the job a slot, or say what it waits for."""
    training = Limits(settings.max_running_jobs, settings.max_running_jobs_per_tenant)
    limits = training if kind == "train" else ADMISSION_LIMITS
    slots = session.exec(select(SlotRow).where(SlotRow.kind == kind)).all()
    contenders = [
        Contender(sum(s.tenant_id == tenant for s in slots), _last_turn(session, tenant, kind), since, head, tenant)
        for tenant, (since, head) in _heads(session, kind).items()
    ]
    if reason := reason_to_wait(job.id, job.tenant_id, contenders, len(slots), limits):
        return reason
    number = _lowest_free(slot.number for slot in slots)
    own_number = _lowest_free(slot.tenant_number for slot in slots if slot.tenant_id == job.tenant_id)
    session.add(SlotRow(job_id=job.id, kind=kind, number=number, tenant_id=job.tenant_id, tenant_number=own_number))
    job.waiting_since = job.waiting_for = None
    _wake_heads(session, kind)
    return None


def leave(session: Session, job: JobRow, kind: AttemptKind) -> None:
    """Give up the job's slot or its place in the queue, and let whoever is next try."""
    session.exec(delete(SlotRow).where(col(SlotRow.job_id) == job.id))
    job.waiting_since = job.waiting_for = None
    _wake_heads(session, kind)


def is_head(session: Session, job: JobRow, kind: AttemptKind) -> bool:
    """Whether it is its tenant's oldest waiting job."""
    return _heads(session, kind)[job.tenant_id][1] == job.id


def _heads(session: Session, kind: str) -> dict[str, tuple[float, str]]:
    """When each tenant's oldest waiting job was made, and its id."""
    waiting = select(JobRow.tenant_id, JobRow.created_at, JobRow.id).where(
        JobRow.status == WAITING_STATUS[kind], col(JobRow.waiting_since).is_not(None)
    )
    newest_first = waiting.order_by(col(JobRow.created_at).desc(), col(JobRow.id).desc())
    return {tenant_id: (created_at, job_id) for tenant_id, created_at, job_id in session.exec(newest_first)}


def _last_turn(session: Session, tenant_id: str, kind: str) -> float:
    own = select(func.max(AttemptRow.created_at)).where(AttemptRow.tenant_id == tenant_id, AttemptRow.kind == kind)
    return session.exec(own).one() or 0.0


def _wake_heads(session: Session, kind: str) -> None:
    heads = [job_id for _, job_id in _heads(session, kind).values()]
    session.exec(update(JobRow).where(col(JobRow.id).in_(heads)).values(next_run_at=time.time()))


def _lowest_free(taken: Iterable[int]) -> int:
    used = set(taken)
    return next(number for number in itertools.count() if number not in used)
