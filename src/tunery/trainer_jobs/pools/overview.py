"""The operator's view of training pools: their replicas, the jobs on each, and how busy they have been."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from sqlalchemy import func
from sqlmodel import Session, col, select

from tunery.catalog import service as catalog
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.settings import Settings
from tunery.core.tables import AttemptRow
from tunery.schemas.base import Page
from tunery.schemas.models import FULL_BITS
from tunery.schemas.pool_layouts import PoolLayout
from tunery.schemas.training_pools import TrainingPool, TrainingPoolChanges, TrainingReplica
from tunery.serving.pools.service import replica_status
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.trainer_jobs.pools import service
from tunery.trainer_jobs.pools.tables import TrainingPoolRow, training_pool_id


def list_pools(platform: Platform) -> Page[TrainingPool]:
    with platform.db.read() as session:
        return Page.of(describe_all(session, platform.settings))


def scale_pool(platform: Platform, model: str, changes: TrainingPoolChanges) -> TrainingPool:
    """Set a pool's range of shared replicas, and describe it. `model` is a base model's name, or the pool's id."""
    with platform.db.write() as session:
        named = session.get(TrainingPoolRow, model)
        if named and changes.base_bits not in (None, named.base_bits):
            message = f"base_bits: this pool holds its model in {named.base_bits} bits. Give the base model's name."
            raise ApiError(400, message, "base_bits")
        pool = service.scale_pool(platform, session, model, changes, changes.base_bits or FULL_BITS)
        return _describe(session, platform.settings, [pool])[0]


def describe_all(session: Session, settings: Settings) -> list[TrainingPool]:
    return _describe(session, settings, session.exec(select(TrainingPoolRow).order_by(col(TrainingPoolRow.id))).all())


def shared_seconds(session: Session) -> tuple[float, float]:
    """Return how long all shared replicas, past and present, have been ready, and how long they have been busy."""
    query = select(func.sum(AttemptRow.observed_seconds), func.sum(AttemptRow.busy_seconds)).where(
        col(AttemptRow.owner_id).in_(select(TrainingPoolRow.id)), col(AttemptRow.sole_job_id).is_(None)
    )
    ready, busy = session.exec(query).one()
    return ready or 0, busy or 0


def _describe(session: Session, settings: Settings, pools: Sequence[TrainingPoolRow]) -> list[TrainingPool]:
    replicas = _replicas_by_pool(session)
    waiting = _waiting_jobs_by_pool(session)
    described = []
    for pool in pools:
        min_replicas, max_replicas = service.configured_range(settings, pool)
        described.append(
            TrainingPool(
                id=pool.id,
                base_model=catalog.name_of(pool.base_model_id),
                base_bits=pool.base_bits,
                min_replicas=min_replicas,
                max_replicas=max_replicas,
                replicas=replicas[pool.id],
                waiting_jobs=waiting[pool.id],
                error=pool.error,
            )
        )
    return described


def _replicas_by_pool(session: Session) -> defaultdict[str, list[TrainingReplica]]:
    query = select(AttemptRow).where(col(AttemptRow.ended_at).is_(None), col(AttemptRow.kind).in_(["train", "learner"]))
    unended = session.exec(query.order_by(col(AttemptRow.created_at))).all()
    replicas = defaultdict(list)
    for replica in (attempt for attempt in unended if attempt.kind == "learner"):
        described = TrainingReplica(
            id=replica.id,
            status=replica_status(replica),
            waiting_for=replica.waiting_for,
            shared=replica.sole_job_id is None,
            jobs=[runner.owner_id for runner in unended if runner.replica_id == replica.id],
            ready_seconds=replica.observed_seconds,
            busy_seconds=replica.busy_seconds or 0,
            gpus=replica.pool_gpus.count,
            layout=PoolLayout(**replica.layout).explanation if replica.layout else None,
        )
        replicas[replica.owner_id].append(described)
    return replicas


def _waiting_jobs_by_pool(session: Session) -> Counter[str]:
    queued = select(JobRow.base_model_id, JobRow.hyperparameters).filter_by(status="queued")
    return Counter(
        training_pool_id(base_model_id, hyperparameters.get("base_bits", FULL_BITS))
        for base_model_id, hyperparameters in session.exec(queued)
    )
