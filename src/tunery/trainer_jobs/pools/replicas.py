"""Reads which jobs run on which replicas, and records a job's placement. Its callers hold the writers' lock."""

import time
from collections import Counter
from collections.abc import Sequence

from sqlalchemy import func
from sqlmodel import Session, col, select

from tunery.catalog import capacity
from tunery.catalog import service as catalog
from tunery.core import attempts
from tunery.core.errors import ApiError
from tunery.core.ids import new_secret
from tunery.core.leases import wake
from tunery.core.settings import Settings
from tunery.core.tables import AttemptRow
from tunery.schemas.attempts import PoolAccess
from tunery.schemas.models import FULL_BITS
from tunery.schemas.pool_tickets import Ticket
from tunery.serving.pools.replicas import replica_url
from tunery.trainer_jobs.jobs import events
from tunery.trainer_jobs.jobs.tables import JobRow, SlotRow
from tunery.trainer_jobs.pools import compute
from tunery.trainer_jobs.pools.placement import Machine, Need
from tunery.trainer_jobs.pools.tables import TrainingPoolRow, training_pool_id


def pool_row(session: Session, base_model_id: str, base_bits: int) -> TrainingPoolRow:
    """Return a training pool, creating its row if there is none yet."""
    pool_id = training_pool_id(base_model_id, base_bits)
    pool = session.get(TrainingPoolRow, pool_id)
    if not pool:
        pool = TrainingPoolRow(id=pool_id, base_model_id=base_model_id, base_bits=base_bits)
        session.add(pool)
    return pool


def pool_of(session: Session, job: JobRow) -> TrainingPoolRow:
    return pool_row(session, job.base_model_id, job.hyperparameters.get("base_bits", FULL_BITS))


def expects_a_job(session: Session, pool: TrainingPoolRow) -> bool:
    """Return whether a job that will share one of the pool's replicas is being admitted, or is about to be placed."""
    of_model = select(JobRow).filter_by(base_model_id=pool.base_model_id)
    admitting = of_model.join(SlotRow).where(SlotRow.kind == "admit")
    just_queued = of_model.filter_by(status="queued", waiting_for=None).where(col(JobRow.waiting_since).is_not(None))
    coming = [*session.exec(admitting), *session.exec(just_queued)]
    return any(pool_of(session, job) is pool and not compute.runs_alone(job) for job in coming)


def need_of(session: Session, job: JobRow) -> Need:
    pool = pool_of(session, job)
    return Need(pool.id, compute.runs_alone(job), pool.max_replicas)


def is_open(replica: AttemptRow) -> bool:
    """Return whether a replica is shared and still takes jobs.

    One with no record of its GPUs is the previous release's, which would not understand a new runner.
    """
    return not (replica.sole_job_id or replica.draining_at or replica.gpus is None)


def runners_on(session: Session, replica_id: str) -> Sequence[AttemptRow]:
    """Return the attempts of the jobs that are on a replica now. Each one's `owner_id` is its job's id."""
    return session.exec(select(AttemptRow).filter_by(replica_id=replica_id, ended_at=None)).all()


def idle_since(session: Session, replica: AttemptRow) -> float:
    """Return when the last job left a replica that has none, or when it was started if it never had one."""
    return session.exec(select(func.max(AttemptRow.ended_at)).filter_by(replica_id=replica.id)).one() or (
        replica.created_at
    )


def machines(session: Session) -> list[Machine]:
    """Return every machine that training holds, oldest first."""
    query = select(AttemptRow).where(col(AttemptRow.ended_at).is_(None), col(AttemptRow.kind).in_(["train", "learner"]))
    unended = session.exec(query.order_by(col(AttemptRow.created_at))).all()
    jobs = Counter(attempt.replica_id for attempt in unended)
    open_so_far = Counter[str]()
    found = []
    for attempt in unended:
        if attempt.kind == "learner":
            pool = session.get_one(TrainingPoolRow, attempt.owner_id)
            open_so_far[pool.id] += is_open(attempt)
            is_kept = open_so_far[pool.id] <= pool.min_replicas
            is_ready = bool(attempt.engine_port)
            found.append(Machine(attempt.id, pool.id, jobs[attempt.id], is_open(attempt), is_ready, is_kept))
        elif not attempt.replica_id:  # a runner that the previous release started holds a machine itself
            found.append(Machine(attempt.id, "", jobs=1, is_open=False))
    return found


def shared_sizes(settings: Settings) -> dict[str, int]:
    """Return the fields of `TrainingPoolSpec` that a shared replica plans its memory for."""
    return {"max_adapters": settings.max_jobs_per_replica, "max_rank": settings.max_lora_rank}


def start(session: Session, settings: Settings, pool: TrainingPoolRow, sole_job: JobRow | None = None) -> AttemptRow:
    """Add a replica to a pool, for its reconciler to launch. With `sole_job`, no other job may join it."""
    replica = attempts.begin(session, "learner", pool.id, sole_job.tenant_id if sole_job else None)
    replica.engine_key = new_secret()
    replica.gpus = capacity.pool_gpus(settings, catalog.get(session, pool.base_model_id)).model_dump()
    if sole_job:
        replica.sole_job_id = sole_job.id
        replica.compute = compute.of(sole_job)
        replica.sizes = {"max_adapters": 1, "max_rank": max(settings.max_lora_rank, compute.rank_of(sole_job))}
    else:
        replica.compute = "shared"
        replica.sizes = shared_sizes(settings)
    wake(pool)
    return replica


def close(session: Session, replica: AttemptRow) -> None:
    """Let no more jobs join a replica. Its reconciler stops it as soon as it has none."""
    if not replica.draining_at:
        replica.draining_at = time.time()
        wake(session.get_one(TrainingPoolRow, replica.owner_id))


def begin_runner(session: Session, job: JobRow, replica_id: str) -> None:
    """Add the job's next attempt at training, on this replica. The job is told if its number of GPUs changes."""
    gpus = session.get_one(AttemptRow, replica_id).pool_gpus.count
    runner = attempts.begin(session, "train", job.id, job.tenant_id)
    runner.replica_id = replica_id
    runner.compute = compute.of(job)
    runner.billed_gpus = gpus
    if gpus != (job.gpus or 1):
        on = f"{gpus} GPUs, so each of its seconds is billed as {gpus}" if gpus > 1 else "one GPU from now on"
        events.say(session, job, f"The job trains on {on}.")
    job.gpus = gpus


def replica_of(session: Session, runner: AttemptRow) -> AttemptRow | None:
    """Return the replica that an attempt was placed on. Admissions have none, nor has the previous release's runner."""
    return session.get(AttemptRow, runner.replica_id) if runner.replica_id else None


def access(session: Session, runner: AttemptRow) -> PoolAccess | None:
    """Return how a runner calls its replica, or None while the replica is not ready."""
    replica = replica_of(session, runner)
    if not replica:
        raise ApiError(409, "This attempt was not placed on a training pool.")
    if replica.ended_at or not (replica.host and replica.engine_port):
        return None
    token = Ticket(runner.id, runner.tenant_id or "").signed(replica.engine_key or "")
    return PoolAccess(url=replica_url(replica.host, replica.engine_port), token=token)
