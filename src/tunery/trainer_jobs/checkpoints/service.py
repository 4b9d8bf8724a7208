"""Checkpoints: registering them as adapters, choosing which to keep, and removing the files of the rest."""

import math
import time
from collections.abc import Sequence

from sqlmodel import Session, col

from tunery.catalog import service as catalog
from tunery.core import attempts
from tunery.core.ids import new_id
from tunery.core.leases import Lease, wake
from tunery.core.platform import Platform
from tunery.core.scope import Paging, get_owned, owned, page
from tunery.core.settings import DAY
from tunery.schemas.attempts import OPTIMIZER_STATE, Manifest
from tunery.schemas.base import Page
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.jobs import Checkpoint
from tunery.schemas.models import ADAPTER_FILES
from tunery.serving.adapters.tables import AdapterRow
from tunery.serving.adapters.validation import AdapterConfig
from tunery.serving.models import tuned_name
from tunery.serving.pools.service import unpin
from tunery.trainer_jobs.checkpoints.tables import CheckpointRow
from tunery.trainer_jobs.jobs.references import users_of
from tunery.trainer_jobs.jobs.tables import JobRow

KEEP_PAUSES = 8
VALIDATION_SCORES = ("full_valid_mean_reward", "full_valid_evaluation_score")
VALIDATION_LOSS = "full_valid_loss"  # a supervised job's


def ranked(rows: Sequence[CheckpointRow]) -> list[CheckpointRow]:
    """Those that were validated, the best first; of equals, the later.

    The evaluation grader comes first, since a hacked reward is highest where the model is worst. Rewards from
    different versions of the grader cannot be compared, so a later version's come first.
    """

    def merit(row: CheckpointRow) -> tuple[float, ...]:
        reward, evaluation_score = (row.metrics.get(name, -math.inf) for name in VALIDATION_SCORES)
        return evaluation_score, row.grader_version, reward, -row.metrics.get(VALIDATION_LOSS, 0), row.step

    return sorted(
        (row for row in rows if row.metrics.keys() & {*VALIDATION_SCORES, VALIDATION_LOSS}), key=merit, reverse=True
    )


def steps_to_keep(rows: Sequence[CheckpointRow], best: int) -> set[int]:
    """The last, the best few, and the latest few at which the job paused, which are the places to fork from."""
    pauses = sorted(row.step for row in rows if row.paused)[-KEEP_PAUSES:]
    return {max(row.step for row in rows), *(row.step for row in ranked(rows)[:best]), *pauses}


def of_job(session: Session, job: JobRow) -> Sequence[CheckpointRow]:
    query = owned(CheckpointRow, job.tenant_id).where(CheckpointRow.job_id == job.id)
    return session.exec(query.order_by(col(CheckpointRow.step))).all()


def best_model(session: Session, job: JobRow) -> str | None:
    best = ranked(of_job(session, job))
    return session.get_one(AdapterRow, best[0].adapter_id).model if best else None


def model_name(job: JobRow) -> str:
    return tuned_name(catalog.name_of(job.base_model_id), job.tenant_id, job.suffix or "", job.id)


def last_adapter(session: Session, job: JobRow) -> AdapterRow | None:
    own = owned(AdapterRow, job.tenant_id).where(AdapterRow.job_id == job.id)
    return session.exec(own.order_by(col(AdapterRow.step).desc()).limit(1)).first()


def committed_step(session: Session, job: JobRow) -> int:
    last = last_adapter(session, job)
    return (last.step or 0) if last else 0


def register(
    session: Session, job: JobRow, manifest: Manifest, prefix: str, config: AdapterConfig, size: int
) -> AdapterRow:
    adapter = AdapterRow(
        id=new_id("adapter-"),
        tenant_id=job.tenant_id,
        model=f"{model_name(job)}:ckpt-step-{manifest.step}",
        base_model_id=job.base_model_id,
        job_id=job.id,
        step=manifest.step,
        rank=config.r,
        alpha=int(config.lora_alpha),
        size=size,
        created_at=time.time() - manifest.later_seconds,  # judges' tokens from then on belong to later steps
        blob_prefix=prefix,
        thinking=job.hyperparameters.get("thinking", False),
    )
    session.add(adapter)
    session.flush()
    session.add(
        CheckpointRow(
            id=new_id("ftckpt_"),
            tenant_id=job.tenant_id,
            job_id=job.id,
            step=manifest.step,
            adapter_id=adapter.id,
            metrics={**manifest.metrics, "step": manifest.step},
            grader_version=job.grader_version,
        )
    )
    rows = of_job(session, job)
    count = Hyperparameters(**job.hyperparameters).keep_checkpoints
    keep = {row.step for row in rows[-count:]} if job.method == "external" else steps_to_keep(rows, count)
    for row in rows:
        if row.step not in keep and not users_of(session, old := session.get_one(AdapterRow, row.adapter_id)):
            mark_deleted(session, old)
    request_sweep(job)
    return adapter


def publish(session: Session, job: JobRow, last: AdapterRow) -> None:
    """Give the last checkpoint's weights the job's own name."""
    job.fine_tuned_model = model_name(job)
    fields = last.model_dump(exclude={"id", "model", "created_at"})
    session.add(AdapterRow(id=new_id("adapter-"), model=job.fine_tuned_model, **fields))


def list_checkpoints(platform: Platform, tenant_id: str, job_id: str, paging: Paging) -> Page[Checkpoint]:
    with platform.db.read() as session:
        get_owned(session, JobRow, tenant_id, job_id)
        query = owned(CheckpointRow, tenant_id).where(CheckpointRow.job_id == job_id)
        rows, more = page(session, query, CheckpointRow, tenant_id, paging, by=CheckpointRow.step)
        described = [
            Checkpoint(
                id=row.id,
                created_at=int(row.created_at),
                fine_tuning_job_id=job_id,
                step_number=row.step,
                fine_tuned_model_checkpoint=session.get_one(AdapterRow, row.adapter_id).model,
                metrics=row.metrics,
            )
            for row in rows
        ]
    return Page.of(described, more)


def expire(platform: Platform, lease: Lease[JobRow]) -> float | None:
    """In time a finished job keeps only its best and last checkpoints, and any in use. Returns when to look again."""
    with platform.db.read() as session:
        if not _spare(of_job(session, lease.row)):
            return None
    if (left := (lease.row.finished_at or 0) + platform.settings.checkpoint_days * DAY - time.time()) > 0:
        return left
    with lease.write() as (session, job):
        adapters = [session.get_one(AdapterRow, row.adapter_id) for row in _spare(of_job(session, job))]
        for adapter in (unused := [each for each in adapters if not users_of(session, each)]):
            mark_deleted(session, adapter)
            request_sweep(job)
    return DAY if len(unused) < len(adapters) else None


def _spare(rows: Sequence[CheckpointRow]) -> list[CheckpointRow]:
    return [row for row in rows[:-1] if row not in ranked(rows)[:1]]


def request_sweep(job: JobRow) -> None:
    job.sweep_requested_at = time.time()
    wake(job)


def sweep(platform: Platform, lease: Lease[JobRow]) -> None:
    """Delete the job's blobs that nothing needs, those of checkpoints never committed included."""
    job = lease.row
    with platform.db.read() as session:
        adapters = session.exec(owned(AdapterRow, job.tenant_id).where(AdapterRow.job_id == job.id)).all()
        last, running = last_adapter(session, job), attempts.current(session, job.id)
        committed = committed_step(session, job)
    needed = {adapter.blob_prefix + name for adapter in adapters for name in ADAPTER_FILES}
    if last and not job.finished_at:
        needed.add(last.blob_prefix + OPTIMIZER_STATE)
    for key in platform.blobs.keys(job.blob_prefix):
        attempt_id, step, _ = key.removeprefix(job.blob_prefix).split("/")
        on_its_way = running and running.id == attempt_id and int(step) > committed
        if key not in needed and not on_its_way:
            platform.blobs.delete(key)
    with lease.write() as (_, now):
        if now.sweep_requested_at == job.sweep_requested_at:
            now.sweep_requested_at = None


def mark_deleted(session: Session, adapter: AdapterRow) -> None:
    adapter.deleted_at = time.time()
    unpin(session, adapter)
    own = owned(CheckpointRow, adapter.tenant_id).where(CheckpointRow.job_id == adapter.job_id)
    for checkpoint in session.exec(own.where(CheckpointRow.adapter_id == adapter.id)):
        checkpoint.deleted_at = adapter.deleted_at
