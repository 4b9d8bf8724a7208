"""What a job's workload may read and write. Nothing that it sends is taken on trust."""

from contextlib import ExitStack
from typing import IO

from sqlmodel import Session

from tunery.core import attempts, catalog
from tunery.core.errors import ApiError
from tunery.core.leases import wake
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.schemas.attempts import CHECKPOINT_FILES, EventReport, JobSpec, Manifest, Result
from tunery.schemas.models import ADAPTER_FILES
from tunery.serving.adapter_check import check_adapter
from tunery.serving.tables import AdapterRow
from tunery.trainer_jobs import checkpoints, events
from tunery.trainer_jobs.metering import bill_training
from tunery.trainer_jobs.tables import FileRow, JobRow


def job_spec(platform: Platform, session: Session, attempt: AttemptRow) -> JobSpec:
    job = session.get_one(JobRow, attempt.owner_id)
    return JobSpec(
        base_model=catalog.located(platform.settings, catalog.get(session, job.base_model_id)),
        grader=job.grader,
        hyperparameters=job.hyperparameters,
        seed=job.seed,
        has_validation=job.validation_file_id is not None,
        warm_start=job.start_adapter_id is not None,
        total_steps=job.total_steps,
        checkpoint_step=checkpoints.committed_step(session, job) or None,
        trained_tokens=job.trained_tokens or 0,
        checkpoint_seconds=platform.settings.checkpoint_seconds,
        allow_unconfined_graders=platform.settings.allow_unconfined_graders,
    )


def input_key(session: Session, attempt: AttemptRow, name: str) -> str:
    job = session.get_one(JobRow, attempt.owner_id)
    files = {"training_file": job.training_file_id, "validation_file": job.validation_file_id}
    keys = {param: session.get_one(FileRow, file_id).blob_key for param, file_id in files.items() if file_id}
    if job.start_adapter_id:
        start = session.get_one(AdapterRow, job.start_adapter_id)
        keys |= {f"start/{file}": start.blob_prefix + file for file in ADAPTER_FILES}
    if last := checkpoints.last_adapter(session, job):
        keys |= {f"checkpoint/{file}": last.blob_prefix + file for file in CHECKPOINT_FILES}
    if name not in keys:
        raise ApiError(404, "This attempt has no such input.")
    return keys[name]


def is_cancelled(session: Session, attempt: AttemptRow) -> bool:
    job = session.get(JobRow, attempt.owner_id)
    return bool(job and job.cancel_requested_at)


def record_event(session: Session, attempt: AttemptRow, report: EventReport) -> None:
    job = _training_job(session, attempt)
    events.record(session, job, report)
    if report.type == "metrics" and isinstance(step := report.data.get("step"), int):
        job.step = min(max(step, 0), job.total_steps or 0)


def store_output(platform: Platform, attempt: AttemptRow, step: int, name: str, content: IO[bytes]) -> None:
    with platform.db.read() as session:
        job = _training_job(session, attempt)
        if name not in CHECKPOINT_FILES or not checkpoints.committed_step(session, job) < step <= (
            job.total_steps or 0
        ):
            raise ApiError(409, "That is not a file of a checkpoint still to come.")
    platform.blobs.put(_output_prefix(job, attempt, step) + name, content)


def commit_checkpoint(platform: Platform, attempt: AttemptRow, manifest: Manifest) -> None:
    with platform.db.read() as session:
        job = _training_job(session, attempt)
        admitted = attempts.latest(session, job.id, "admit")
    admission = Result.model_validate(admitted.result).admission if admitted else None
    prefix = _output_prefix(job, attempt, manifest.step)
    if not {prefix + name for name in CHECKPOINT_FILES} <= set(platform.blobs.keys(prefix)):
        raise ApiError(400, f"A checkpoint needs {', '.join(CHECKPOINT_FILES)}.")
    with ExitStack() as stack:
        files = {name: stack.enter_context(platform.blobs.open(prefix + name)) for name in ADAPTER_FILES}
        config = check_adapter(files, admission.modules if admission else {})
    size = sum(platform.blobs.size(prefix + name) for name in ADAPTER_FILES)
    with platform.db.write() as session:
        attempt = attempts.live(session, attempt.id, attempt.token_hash or "")
        job = _training_job(session, attempt)
        if manifest.step > checkpoints.committed_step(session, job):  # otherwise a repeat, after a lost reply
            checkpoints.register(session, job, manifest, prefix, config, size)
            job.trained_tokens, job.failures = manifest.trained_tokens, 0
            bill_training(session, job, attempt)


def record_result(session: Session, attempt: AttemptRow, result: Result) -> None:
    if not (job := session.get(JobRow, attempt.owner_id)):
        raise ApiError(403, "Only a job's attempt has a result.")
    if attempt.result is None:
        attempt.result = result.model_dump()
    wake(job)


def _training_job(session: Session, attempt: AttemptRow) -> JobRow:
    if attempt.kind != "train":
        raise ApiError(403, "Only a training attempt may write this.")
    return session.get_one(JobRow, attempt.owner_id)


def _output_prefix(job: JobRow, attempt: AttemptRow, step: int) -> str:
    return f"{job.blob_prefix}{attempt.id}/{step}/"
