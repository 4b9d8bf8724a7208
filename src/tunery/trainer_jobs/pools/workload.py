"""A training pool's workload: one replica, which holds the base model and its jobs' adapters."""

import logging
import time
from dataclasses import asdict

from sqlmodel import Session

from tunery.catalog import capacity
from tunery.catalog import service as catalog
from tunery.core import attempts
from tunery.core.attempts import Ending
from tunery.core.errors import ApiError
from tunery.core.leases import Lease, wake
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.core.workloads.kinds import WorkloadKind
from tunery.schemas.attempts import EventReport, Heartbeat, HeartbeatReply, Result, TrainingPoolSpec
from tunery.schemas.jobs import MAX_ERROR_CHARACTERS
from tunery.trainer_jobs.jobs import events, queue
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.trainer_jobs.pools import losses, replicas, shares, sizes
from tunery.trainer_jobs.pools.tables import TrainingPoolRow

log = logging.getLogger(__name__)


def _spec(platform: Platform, session: Session, pool: TrainingPoolRow, replica: AttemptRow) -> TrainingPoolSpec:
    settings = platform.settings
    entry = catalog.with_local_source(settings, catalog.get(session, pool.base_model_id))
    sole_job = sizes.needs_of(session, session.get_one(JobRow, replica.sole_job_id)) if replica.sole_job_id else None
    with_vllm = capacity.samples_with_vllm(settings, entry, pool.base_bits)
    with_vllm &= not sole_job or sole_job.method == "reinforcement"
    spec = TrainingPoolSpec(
        base_model=entry,
        base_bits=pool.base_bits,
        key=replica.engine_key or "",
        vllm_command=settings.vllm_command if with_vllm else None,
        memory_bytes=capacity.memory_bytes(settings, entry, "training"),
        sole_job=sole_job,
        gpus=replica.pool_gpus,
        **replica.sizes or {},
    )
    if spec.gpus.count > 1:
        spec.silence_seconds = settings.heartbeat_timeout_seconds
    return spec


def _on_heartbeat(_: Platform, session: Session, __: TrainingPoolRow, replica: AttemptRow, beat: Heartbeat) -> None:
    if not beat.pool:
        return
    now = time.time()
    shares.record(session, replica, beat.pool, now)
    if beat.pool.layout and not replica.layout:
        replica.layout = beat.pool.layout.model_dump()
    if beat.pool.stopping:
        replica.evicted_at = replica.evicted_at or now
        replica.draining_at = replica.draining_at or now


def _heartbeat_reply(session: Session, _: TrainingPoolRow, replica: AttemptRow, beat: Heartbeat) -> HeartbeatReply:
    if not (beat.pool and beat.pool.shares):
        return HeartbeatReply()
    live = {runner.id for runner in replicas.runners_on(session, replica.id)}
    return HeartbeatReply(ended=sorted(beat.pool.shares.keys() - live))


def _tell_jobs(_: Platform, session: Session, __: TrainingPoolRow, replica: AttemptRow, report: EventReport) -> None:
    """Add a replica's message to the events of each job that is on it."""
    for runner in replicas.runners_on(session, replica.id):
        events.record(
            session, session.get_one(JobRow, runner.owner_id), EventReport(key=report.key, message=report.message)
        )


def _on_end(_: Platform, lease: Lease[TrainingPoolRow], replica: AttemptRow, ending: Ending) -> None:
    """Record how a replica ended, and wake the jobs that were on it and those that may want its machine."""
    with attempts.closing(lease, replica, ending) as (session, pool, replica):
        replica.ending = asdict(ending)
        error = losses.reported_error(replica)
        if error or ending.reason == "crashed":
            problem = (error.message if error else ending.detail)[:MAX_ERROR_CHARACTERS]
            log.warning("%s of %s failed: %s", replica.id, pool.id, problem)
            if not replica.sole_job_id:
                pool.error = problem
                pool.failures += 1
                pool.failed_at = time.time()
        for runner in replicas.runners_on(session, replica.id):
            wake(session.get_one(JobRow, runner.owner_id))
        queue.wake_heads(session, "train")


def _check_result(_: Platform, __: AttemptRow, result: Result) -> None:
    if not (result.error or result.crash or result.preempted):
        raise ApiError(403, "A replica reports only its failure, or that it was told to stop.")


LEARNER = WorkloadKind(
    TrainingPoolRow,
    "tunery.training_pool",
    _spec,
    lambda *_: None,
    _on_end,
    hardware=lambda session, pool: catalog.get(session, pool.base_model_id).hardware,
    heartbeat_reply=_heartbeat_reply,
    on_heartbeat=_on_heartbeat,
    # No tenant pays for this time. It is how long the replica has been ready, to set beside how long it was busy.
    is_billable=lambda replica, _: bool(replica.engine_port),
    leader_host=lambda replica: replica.host,
    record_event=_tell_jobs,
    check_result=_check_result,
)
