"""The training pools' reconciler, which launches, watches and stops their replicas, and keeps the operator's minimum.

The job queue adds a replica when a job needs one. A replica is closed before it is stopped, so no job joins it between.
"""

import time

from sqlmodel import Session, col, select

from tunery.catalog import capacity
from tunery.catalog import service as catalog
from tunery.core import attempts
from tunery.core.attempts import Ending
from tunery.core.compute.kubernetes.statuses import WAITS_FOR_ROOM
from tunery.core.compute.local_gpus import WAITING_FOR_GPU
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.settings import Settings
from tunery.core.tables import AttemptRow
from tunery.core.workloads.supervision import PREEMPTED, supervise
from tunery.trainer_jobs.jobs import queue
from tunery.trainer_jobs.pools import replicas
from tunery.trainer_jobs.pools.tables import TrainingPoolRow
from tunery.trainer_jobs.pools.workload import LEARNER

WATCH_SECONDS = 1.0


def step(platform: Platform, lease: Lease[TrainingPoolRow]) -> float | None:
    """Check a pool's replicas and resize it. Return the seconds until the next step, or None to wait until woken."""
    with platform.db.read() as session:
        unended = attempts.unended(session, lease.row.id)
        stops = [_reason_to_stop(session, replica) for replica in unended]
    for replica, stop in zip(unended, stops, strict=True):
        if supervise(platform, LEARNER, lease, replica, stop):
            return 0
    with lease.write() as (session, pool):
        return _resize(session, platform.settings, pool, time.time())


def _reason_to_stop(session: Session, replica: AttemptRow) -> Ending | None:
    if replica.evicted_at and not replica.engine_port:  # its jobs have nothing to save
        return PREEMPTED
    if replicas.is_open(replica) or replicas.runners_on(session, replica.id):
        return None
    return Ending("stopped")


def _resize(session: Session, settings: Settings, pool: TrainingPoolRow, now: float) -> float | None:
    """Close the shared replicas that are not wanted, or start one that the minimum lacks."""
    unended = attempts.unended(session, pool.id)
    shared = [replica for replica in unended if replicas.is_open(replica)]
    jobs = {replica.id: len(replicas.runners_on(session, replica.id)) for replica in shared}
    # The most useful replicas are kept: busiest, ready, oldest.
    shared.sort(key=lambda replica: (-jobs[replica.id], not replica.engine_port, replica.number))
    entry = catalog.get(session, pool.base_model_id)
    gpus = capacity.pool_gpus(settings, entry)
    on_gpu = entry.hardware.device == "cuda"
    waiting = _kinds_waiting_for_gpu(session) if on_gpu else set()
    # The minimum must not keep this machine's GPUs idle while work waits for them.
    minimum = 0 if waiting else pool.min_replicas
    for rank, replica in enumerate(shared):
        is_over_maximum = pool.max_replicas is not None and rank >= pool.max_replicas
        is_outdated = replica.sizes != replicas.shared_sizes(settings) or replica.pool_gpus != gpus
        is_spare = rank >= minimum and not jobs[replica.id]
        # A replica that jobs kept joining would never free its GPUs for the jobs of another.
        holds_gpus_that_a_job_awaits = "learner" in waiting and bool(replica.engine_port)
        is_unwanted = is_over_maximum or is_outdated or holds_gpus_that_a_job_awaits
        if is_unwanted or (is_spare and _may_stop(session, settings, pool, replica, on_gpu, now)):
            replicas.close(session, replica)
    if any(replica.engine_port for replica in shared):
        pool.failures = 0
        pool.error = None
    if len(shared) < minimum:
        queue.start_spare_replica(session, settings, pool)
    return WATCH_SECONDS if unended or pool.min_replicas else None


def _kinds_waiting_for_gpu(session: Session) -> set[str]:
    """Return the kinds of workload that wait for this machine's GPUs. A replica counts only if it has jobs."""
    waiting = session.exec(select(AttemptRow).filter_by(ended_at=None, waiting_for=WAITING_FOR_GPU)).all()
    return {each.kind for each in waiting if each.kind != "learner" or replicas.runners_on(session, each.id)}


def _may_stop(
    session: Session, settings: Settings, pool: TrainingPoolRow, replica: AttemptRow, on_gpu: bool, now: float
) -> bool:
    """Return whether a replica with no jobs should stop: its idle time is up, or other work wants its hardware."""
    idle_since = replicas.idle_since(session, replica)
    if now - idle_since >= settings.training_pool_idle_seconds and not replicas.expects_a_job(session, pool):
        return True
    rivals = select(AttemptRow.id).where(col(AttemptRow.ended_at).is_(None), AttemptRow.id != replica.id)
    if settings.compute != "local":
        rivals = rivals.where(col(AttemptRow.waiting_for).in_(WAITS_FOR_ROOM))
    elif on_gpu:
        rivals = rivals.where(AttemptRow.waiting_for == WAITING_FOR_GPU)
    else:
        return False
    return session.exec(rivals.limit(1)).first() is not None
