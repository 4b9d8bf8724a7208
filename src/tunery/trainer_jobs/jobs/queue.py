"""The job queue, which gives tenants fair turns to start their jobs. A job holds a slot while it runs a workload.

Admission and training have separate queues, each with a limit for one tenant. A fixed number of admissions run at once.
A job trains once `pools/placement.py` finds room for it. All of this happens under the writers' lock, so the limits
hold across servers.
"""

import itertools
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, delete, func, or_, update
from sqlmodel import Session, col, select

from tunery.core import attempts
from tunery.core.settings import Settings
from tunery.core.tables import AttemptRow
from tunery.schemas.attempts import AttemptKind
from tunery.trainer_jobs.jobs.tables import JobRow, SlotRow
from tunery.trainer_jobs.pools import compute, replicas
from tunery.trainer_jobs.pools.placement import (
    FOR_CAPACITY,
    FOR_IDLE_REPLICA,
    FOR_TURN,
    Displace,
    Join,
    Limits,
    Start,
    Wait,
    place,
)
from tunery.trainer_jobs.pools.tables import TrainingPoolRow

WAITING_STATUS = {"admit": "validating_files", "train": "queued"}
MAX_ADMISSIONS = 4
MAX_ADMISSIONS_PER_TENANT = 1
LONGEST_RESTART_SECONDS = 600


@dataclass(frozen=True, order=True)
class Contender:
    """A tenant with a job waiting. Contenders sort in turn order: fewest jobs running, then longest since a turn."""

    running: int
    last_turn_at: float
    created_at: float  # of the tenant's oldest waiting job
    job_id: str  # of the same job
    tenant_id: str


def own_reason_to_wait(job_id: str, tenant: Contender, per_tenant: int) -> str | None:
    """Return which of its own tenant's jobs the job must wait for, or None if it is the tenant's next."""
    if tenant.running >= per_tenant:
        return f"another of your jobs to finish: a tenant may run {per_tenant} at a time"
    return "your earlier jobs to start" if tenant.job_id != job_id else None


def ahead_of(tenant: Contender, contenders: Iterable[Contender], per_tenant: int) -> list[Contender]:
    """Return the tenants whose turns come before this tenant's, in order. A tenant at its own limit has no turn."""
    return sorted(other for other in contenders if other < tenant and other.running < per_tenant)


def begin_attempt(session: Session, settings: Settings, job: JobRow, kind: AttemptKind) -> str | None:
    """Give the job a slot and begin its next attempt, or return what it must wait for."""
    per_tenant = settings.max_running_jobs_per_tenant if kind == "train" else MAX_ADMISSIONS_PER_TENANT
    slots = session.exec(select(SlotRow).filter_by(kind=kind)).all()
    contenders = _contenders(session, kind, slots)
    tenant = contenders[job.tenant_id]
    if reason := own_reason_to_wait(job.id, tenant, per_tenant):
        return reason
    ahead = ahead_of(tenant, contenders.values(), per_tenant)
    if kind == "train":
        reason = _begin_training(session, settings, job, ahead)
    else:
        reason = _begin_admission(session, settings, job, len(slots), len(ahead))
    if reason:
        return reason
    number = _lowest_free({slot.number for slot in slots})
    tenant_number = _lowest_free({slot.tenant_number for slot in slots if slot.tenant_id == job.tenant_id})
    session.add(SlotRow(job_id=job.id, kind=kind, number=number, tenant_id=job.tenant_id, tenant_number=tenant_number))
    _stop_waiting(session, job, kind)
    return None


def _begin_admission(session: Session, settings: Settings, job: JobRow, running: int, ahead: int) -> str | None:
    """Begin the job's admission, or return what it must wait for. Its pool loads the model meanwhile, if it can."""
    if running >= MAX_ADMISSIONS:
        return f"{FOR_CAPACITY}: this installation checks {MAX_ADMISSIONS} at a time, shared fairly between tenants"
    if running + ahead >= MAX_ADMISSIONS:
        return FOR_TURN
    attempts.begin(session, "admit", job.id, job.tenant_id)
    if not compute.runs_alone(job):
        pool = replicas.pool_of(session, job)
        if not any(map(replicas.is_open, attempts.unended(session, pool.id))):
            start_spare_replica(session, settings, pool)
    return None


def _begin_training(session: Session, settings: Settings, job: JobRow, ahead: Sequence[Contender]) -> str | None:
    """Place the job on a replica and begin its runner's attempt, or return what it must wait for."""
    need = replicas.need_of(session, job)
    needs_ahead = [replicas.need_of(session, session.get_one(JobRow, other.job_id)) for other in ahead]
    limits = Limits(settings.max_running_jobs, settings.max_jobs_per_replica)
    match place(need, needs_ahead, replicas.machines(session), limits):
        case Wait(reason):
            return reason
        case Displace(replica_id):
            replicas.close(session, session.get_one(AttemptRow, replica_id))
            return FOR_IDLE_REPLICA
        case Join(replica_id):
            replicas.begin_runner(session, job, replica_id)
        case Start():
            replica = replicas.start(session, settings, replicas.pool_of(session, job), job if need.alone else None)
            replicas.begin_runner(session, job, replica.id)
    return None


def start_spare_replica(session: Session, settings: Settings, pool: TrainingPoolRow) -> None:
    """Start a shared replica that no job is placed on yet, if a machine is free that no queued job could take.

    After each failure in a row, the pool waits twice as long before it tries this again.
    """
    if time.time() < (pool.failed_at or 0) + min(2**pool.failures, LONGEST_RESTART_SECONDS):
        return
    if len(replicas.machines(session)) >= settings.max_running_jobs:
        return
    slots = session.exec(select(SlotRow).filter_by(kind="train")).all()
    for tenant in _contenders(session, "train", slots).values():
        if tenant.running < settings.max_running_jobs_per_tenant:
            return
    replicas.start(session, settings, pool)


def leave(session: Session, job: JobRow, kind: AttemptKind) -> None:
    """Give up the job's slot or its place in the queue, and wake the jobs that may be next."""
    session.exec(delete(SlotRow).filter_by(job_id=job.id))
    _stop_waiting(session, job, kind)


def is_head(session: Session, job: JobRow, kind: AttemptKind) -> bool:
    """Return whether the job is its tenant's oldest waiting job."""
    return _heads(session, kind)[job.tenant_id][1] == job.id


def could_use_slot_of(tenant_id: str) -> ColumnElement[bool]:
    """Return the SQL condition that a waiting job could start in a slot that this tenant gave up.

    Another tenant's job could not, if it is waiting because of that tenant's own limit.
    """
    return or_(col(JobRow.tenant_id) == tenant_id, col(JobRow.waiting_for).startswith(FOR_CAPACITY))


def wake_heads(session: Session, kind: str) -> None:
    """Wake each tenant's oldest waiting job, to try for a slot."""
    heads = [job_id for _, job_id in _heads(session, kind).values()]
    session.exec(update(JobRow).where(col(JobRow.id).in_(heads)).values(next_run_at=time.time()))


def _contenders(session: Session, kind: str, slots: Sequence[SlotRow]) -> dict[str, Contender]:
    """Return each tenant that has a job waiting, by its id."""
    running = Counter(slot.tenant_id for slot in slots)
    return {
        tenant_id: Contender(running[tenant_id], _last_turn(session, tenant_id, kind), created_at, job_id, tenant_id)
        for tenant_id, (created_at, job_id) in _heads(session, kind).items()
    }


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
    wake_heads(session, kind)


def _lowest_free(used: set[int]) -> int:
    return next(number for number in itertools.count() if number not in used)
