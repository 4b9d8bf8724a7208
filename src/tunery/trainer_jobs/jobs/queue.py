"""The job queue, which shares a limited number of slots fairly between tenants. A job needs a slot to run a workload.

Admission and training have separate queues, each with a total limit and a per-tenant limit.
"""

import itertools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import delete, func, update
from sqlmodel import Session, col, select

from tunery.core.settings import Settings
from tunery.core.tables import AttemptRow
from tunery.schemas.attempts import AttemptKind
from tunery.trainer_jobs.jobs.tables import JobRow, SlotRow

WAITING_STATUS = {"admit": "validating_files", "train": "queued"}
# How `JobRow.waiting_for` begins when the installation's limit, and not the tenant's, is what the job waits for.
FOR_CAPACITY = "free capacity"


@dataclass(frozen=True)
class Limits:
    total: int
    per_tenant: int


ADMISSION_LIMITS = Limits(total=2, per_tenant=1)


@dataclass(frozen=True, order=True)
class Contender:
    """A tenant with a job waiting. Contenders sort in turn order: fewest jobs running, then longest since a turn."""

    running: int
    last_turn_at: float
    created_at: float  # of the tenant's oldest waiting job
    job_id: str  # of the same job
    tenant_id: str


def reason_to_wait(
    job_id: str, tenant_id: str, contenders: Sequence[Contender], running: int, limits: Limits
) -> str | None:
    """Return what the job must wait for, or None if it may start."""
    tenant = next(contender for contender in contenders if contender.tenant_id == tenant_id)
    if tenant.running >= limits.per_tenant:
        return f"another of your jobs to finish: a tenant may run {limits.per_tenant} at a time"
    if running >= limits.total:
        return f"{FOR_CAPACITY}: this installation runs {limits.total} at a time, shared fairly between tenants"
    if tenant.job_id != job_id:
        return "your earlier jobs to start"
    if tenant != min(contender for contender in contenders if contender.running < limits.per_tenant):
        return "its turn: another tenant has waited longer"
    return None


def take_slot(session: Session, settings: Settings, job: JobRow, kind: AttemptKind) -> str | None:
    """Give the job a slot and return None, or return what it must wait for."""
    training = Limits(settings.max_running_jobs, settings.max_running_jobs_per_tenant)
    limits = training if kind == "train" else ADMISSION_LIMITS
    slots = session.exec(select(SlotRow).filter_by(kind=kind)).all()
    running = Counter(slot.tenant_id for slot in slots)
    contenders = [
        Contender(running[tenant_id], _last_turn(session, tenant_id, kind), created_at, job_id, tenant_id)
        for tenant_id, (created_at, job_id) in _heads(session, kind).items()
    ]
    if reason := reason_to_wait(job.id, job.tenant_id, contenders, len(slots), limits):
        return reason
    number = _lowest_free({slot.number for slot in slots})
    tenant_number = _lowest_free({slot.tenant_number for slot in slots if slot.tenant_id == job.tenant_id})
    session.add(SlotRow(job_id=job.id, kind=kind, number=number, tenant_id=job.tenant_id, tenant_number=tenant_number))
    _stop_waiting(session, job, kind)
    return None


def leave(session: Session, job: JobRow, kind: AttemptKind) -> None:
    """Give up the job's slot or its place in the queue, and wake the jobs that may be next."""
    session.exec(delete(SlotRow).filter_by(job_id=job.id))
    _stop_waiting(session, job, kind)


def is_head(session: Session, job: JobRow, kind: AttemptKind) -> bool:
    """Return whether the job is its tenant's oldest waiting job."""
    return _heads(session, kind)[job.tenant_id][1] == job.id


def _heads(session: Session, kind: str) -> dict[str, tuple[float, str]]:
    """Return the creation time and the id of each tenant's oldest waiting job, by tenant id."""
    waiting = select(JobRow.tenant_id, JobRow.created_at, JobRow.id).where(
        JobRow.status == WAITING_STATUS[kind], col(JobRow.waiting_since).is_not(None)
    )
    newest_first = waiting.order_by(col(JobRow.created_at).desc(), col(JobRow.id).desc())
    return {tenant_id: (created_at, job_id) for tenant_id, created_at, job_id in session.exec(newest_first)}


def _last_turn(session: Session, tenant_id: str, kind: str) -> float:
    """Return when the tenant last began an attempt of this kind, or 0."""
    query = select(func.max(AttemptRow.created_at)).filter_by(tenant_id=tenant_id, kind=kind)
    return session.exec(query).one() or 0.0


def _stop_waiting(session: Session, job: JobRow, kind: str) -> None:
    """Take the job out of the queue, and wake each tenant's oldest waiting job to try for a slot."""
    job.waiting_since = job.waiting_for = None
    heads = [job_id for _, job_id in _heads(session, kind).values()]
    session.exec(update(JobRow).where(col(JobRow.id).in_(heads)).values(next_run_at=time.time()))


def _lowest_free(used: set[int]) -> int:
    return next(number for number in itertools.count() if number not in used)
