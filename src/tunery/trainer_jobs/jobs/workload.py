"""What a job's workload may read and write. Nothing that it sends is taken on trust."""

from contextlib import ExitStack
from typing import IO, Literal

from sqlmodel import Session, select

from tunery.catalog import capacity
from tunery.catalog import service as catalog
from tunery.core import attempts
from tunery.core.errors import ApiError
from tunery.core.leases import wake
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.files.tables import FileRow
from tunery.grading import bundles
from tunery.schemas.attempts import CHECKPOINT_FILES, EventReport, JobSpec, Manifest, Result
from tunery.schemas.datasets import Dataset
from tunery.schemas.models import ADAPTER_FILES
from tunery.schemas.rollouts import GroupReports
from tunery.serving.adapters.tables import AdapterRow
from tunery.serving.adapters.validation import check_adapter
from tunery.trainer_jobs.checkpoints import service as checkpoints
from tunery.trainer_jobs.estimates import service as estimates
from tunery.trainer_jobs.jobs import events, tasks
from tunery.trainer_jobs.jobs.metering import bill_training
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.trainer_jobs.review import alarms, rollouts
from tunery.trainer_jobs.trainers import steps


def job_spec(platform: Platform, session: Session, attempt: AttemptRow) -> JobSpec:
    job = session.get_one(JobRow, attempt.owner_id)
    before = select(AttemptRow).where(AttemptRow.owner_id == job.id, AttemptRow.number == attempt.number - 1)
    previous, settings = session.exec(before).first(), platform.settings
    entry = catalog.located(settings, catalog.get(session, job.base_model_id))
    shape = estimates.shape_of(session, job)
    with_vllm = settings.samples_with_vllm(entry.hardware.device) and entry.vllm_takes_adapters
    return JobSpec(
        longest_prompt=shape.longest_prompt if shape else None,
        base_model=entry,
        tasks=tasks.of(job),
        hyperparameters=job.hyperparameters,
        seed=job.seed,
        files={name: dataset for name, (_, dataset) in _files(session, job).items()},
        external=job.method == "external",
        warm_start=job.start_adapter_id is not None,
        total_steps=job.total_steps,
        checkpoint_step=checkpoints.committed_step(session, job) or None,
        trained_tokens=job.trained_tokens or 0,
        checkpoint_seconds=settings.checkpoint_seconds,
        allow_unconfined_graders=settings.allow_unconfined_graders,
        restarted=bool(previous and previous.end_reason in ("crashed", "interrupted")),
        vllm_command=settings.vllm_command if job.method == "reinforcement" and with_vllm else None,
        memory_bytes=capacity.memory_bytes(settings, entry, "training"),
    )


def input_key(session: Session, attempt: AttemptRow, name: str) -> str:
    job = session.get_one(JobRow, attempt.owner_id)
    keys = {name: file.blob_key for name, (file, _) in _files(session, job).items()}
    keys |= bundles.input_keys(job.tenant_id, *tasks.graders(job), environments=tasks.environments(job))
    if job.start_adapter_id:
        start = session.get_one(AdapterRow, job.start_adapter_id)
        keys |= {f"start/{file}": start.blob_prefix + file for file in ADAPTER_FILES}
    if last := checkpoints.last_adapter(session, job):
        keys |= {f"checkpoint/{file}": last.blob_prefix + file for file in CHECKPOINT_FILES}
    if name not in keys:
        raise ApiError(404, "This attempt has no such input.")
    return keys[name]


def commands(session: Session, attempt: AttemptRow) -> list[Literal["cancel", "pause"]]:
    job = session.get(JobRow, attempt.owner_id)
    return ["cancel"] if job and job.cancel_requested_at else ["pause"] if job and job.paused_for else []


def next_step(session: Session, attempt: AttemptRow) -> str | None:
    return steps.next_content(session, _training_job(session, attempt))


def record_event(platform: Platform, session: Session, attempt: AttemptRow, report: EventReport) -> None:
    job = _training_job(session, attempt)
    if report.type != "metrics" or not isinstance(step := report.data.get("step"), int):
        events.record(session, job, report)
        return
    job.step = min(max(step, 0), job.total_steps or 0)
    data = report.data | ({"grader": job.grader["name"], "grader_version": job.grader_version} if job.grader else {})
    events.record(session, job, report.model_copy(update={"data": data}))
    alarms.observe(session, job, data | {"step": job.step})
    if report.work:
        estimates.refine(platform.settings, session, job, attempt, report.work)


def record_rollouts(platform: Platform, session: Session, attempt: AttemptRow, reports: GroupReports) -> None:
    rollouts.store(
        session, _training_job(session, attempt), reports.groups, platform.settings.rollout_megabytes * 2**20
    )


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
        admission = estimates.admission_of(session, job)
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
            adapter = checkpoints.register(session, job, manifest, prefix, config, size)
            if job.method == "external":
                steps.complete(session, job, adapter, manifest.metrics)
            job.trained_tokens, job.failures = manifest.trained_tokens, 0
            attempt.observed_seconds -= min(manifest.dropped_seconds, attempt.observed_seconds)
            bill_training(session, job, attempt, manifest.later_seconds)
            estimates.note_checkpoint(job, manifest.seconds)
            # Set with the checkpoint, so that a crash just after it cannot skip the review.
            if (every := job.hyperparameters.get("review_every")) and not manifest.step % every:
                job.paused_for = job.paused_for or "review"


def record_result(session: Session, attempt: AttemptRow, result: Result) -> None:
    if not (job := session.get(JobRow, attempt.owner_id)):
        raise ApiError(403, "Only a job's attempt has a result.")
    attempts.conclude(attempt, result)
    wake(job)


def _files(session: Session, job: JobRow) -> dict[str, tuple[FileRow, Dataset]]:
    return tasks.files(session, job.tenant_id, tasks.request_of(job)) if job.training_file_id else {}


def _training_job(session: Session, attempt: AttemptRow) -> JobRow:
    if attempt.kind != "train":
        raise ApiError(403, "Only a training attempt may write this.")
    return session.get_one(JobRow, attempt.owner_id)


def _output_prefix(job: JobRow, attempt: AttemptRow, step: int) -> str:
    return f"{job.blob_prefix}{attempt.id}/{step}/"
