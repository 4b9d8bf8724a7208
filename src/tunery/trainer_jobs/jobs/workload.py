"""A job's two workloads: admission, which checks its files and graders, and training.

Both run tenants' code, so nothing that they send is taken on trust.
"""

from contextlib import ExitStack
from dataclasses import replace
from typing import IO

from sqlmodel import Session, select

from tunery.adapter_files.validation import check_adapter
from tunery.catalog import capacity
from tunery.catalog import service as catalog
from tunery.core import attempts
from tunery.core.attempts import Ending
from tunery.core.errors import ApiError
from tunery.core.leases import Lease, wake
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.core.workloads.kinds import WorkloadKind
from tunery.files.tables import FileRow
from tunery.grading.saved import bundles
from tunery.schemas.attempts import CHECKPOINT_FILES, EventReport, HeartbeatReply, JobSpec, Manifest
from tunery.schemas.datasets import Dataset
from tunery.schemas.graders import singles
from tunery.schemas.job_options import JobOptions, ReinforcementOptions, pick_options
from tunery.schemas.jobs import FINISHED
from tunery.schemas.models import ADAPTER_FILES, FULL_BITS
from tunery.schemas.rollouts import GroupReports
from tunery.serving.adapters.tables import AdapterRow
from tunery.trainer_jobs.checkpoints import service as checkpoints
from tunery.trainer_jobs.estimates import service as estimates
from tunery.trainer_jobs.jobs import budgets, events, metering, stored_request, tasks
from tunery.trainer_jobs.jobs.rewinding import rewind
from tunery.trainer_jobs.jobs.status import apply_transition
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.trainer_jobs.jobs.transitions import after_attempt
from tunery.trainer_jobs.pools import losses, replicas, shares
from tunery.trainer_jobs.pools.tables import TrainingPoolRow
from tunery.trainer_jobs.review import alarms, rollouts
from tunery.trainer_jobs.trainers import steps


def training_file_of(session: Session, adapter: AdapterRow) -> tuple[FileRow, Dataset] | None:
    """Return the file that an adapter was trained on, unless it is deleted. Imports and trainers have no file."""
    job = session.get_one(JobRow, adapter.job_id) if adapter.job_id else None
    if not job or not job.training_file_id:
        return None
    file = session.get_one(FileRow, job.training_file_id)
    return None if file.deleted_at else (file, file.dataset_for(supervised=job.method == "supervised"))


def store_output(platform: Platform, attempt: AttemptRow, step: int, name: str, content: IO[bytes]) -> None:
    """Store one file of a checkpoint. The checkpoint does not exist until it is committed."""
    with platform.db.read() as session:
        job = session.get_one(JobRow, attempt.owner_id)
        is_ahead = checkpoints.committed_step(session, job) < step <= (job.total_steps or 0)
    if name not in CHECKPOINT_FILES or not is_ahead:
        raise ApiError(409, "That is not a file of a checkpoint still to come.")
    platform.blobs.put(_output_prefix(job, attempt, step) + name, content)


def commit_checkpoint(platform: Platform, attempt: AttemptRow, manifest: Manifest) -> None:
    """Check a step's uploaded files against the base model, register them as a checkpoint, and bill the time so far."""
    with platform.db.read() as session:
        job = session.get_one(JobRow, attempt.owner_id)
        admission = estimates.admission_of(session, job)
    prefix = _output_prefix(job, attempt, manifest.step)
    if not {prefix + name for name in CHECKPOINT_FILES} <= set(platform.blobs.keys(prefix)):
        raise ApiError(400, f"A checkpoint needs {', '.join(CHECKPOINT_FILES)}.")
    with ExitStack() as stack:
        files = {name: stack.enter_context(platform.blobs.open(prefix + name)) for name in ADAPTER_FILES}
        config = check_adapter(files, admission.modules if admission else {})
    if config.r > max(platform.settings.max_lora_rank, job.hyperparameters["lora_rank"]):
        raise ApiError(400, f"The checkpoint's rank, {config.r}, is higher than the job may have.")
    size = sum(platform.blobs.size(prefix + name) for name in ADAPTER_FILES)
    with platform.db.write() as session:
        attempt = attempts.live(session, attempt.id, attempt.token_hash)
        job = session.get_one(JobRow, job.id)
        if manifest.step <= checkpoints.committed_step(session, job):
            return  # the workload is repeating a commit whose reply was lost
        adapter = checkpoints.register(session, job, manifest, prefix, config, size)
        if job.method == "external":
            steps.complete(session, job, adapter, manifest.metrics)
        job.trained_tokens = manifest.trained_tokens
        job.restore_retries()
        metering.bill_checkpoint(session, job, attempt, manifest)
        estimates.note_checkpoint(job, manifest.seconds)
        # The pause is set with the checkpoint, so that a crash just after the checkpoint cannot skip the review.
        review_every = job.hyperparameters.get("review_every")
        if review_every and not manifest.step % review_every:
            job.paused_for = job.paused_for or "review"


def _spec(platform: Platform, session: Session, job: JobRow, attempt: AttemptRow) -> JobSpec:
    settings = platform.settings
    previous = session.exec(select(AttemptRow).filter_by(owner_id=job.id, number=attempt.number - 1)).first()
    entry = catalog.with_local_source(settings, catalog.get(session, job.base_model_id))
    shape = estimates.shape_of(session, job)
    with_vllm = capacity.samples_with_vllm(settings, entry, job.hyperparameters.get("base_bits", FULL_BITS))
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
        checkpoint_step=_last_kept_step(session, job),
        trained_tokens=job.trained_tokens or 0,
        checkpoint_seconds=settings.checkpoint_seconds,
        allow_unconfined_graders=settings.allow_unconfined_graders,
        restarted=bool(previous and previous.end_reason in ("crashed", "interrupted")),
        vllm_command=settings.vllm_command if job.method == "reinforcement" and with_vllm else None,
        memory_bytes=capacity.memory_bytes(settings, entry, "training"),
        gpus=capacity.pool_gpus(settings, entry),
        **pick_options(job.options, JobOptions, ReinforcementOptions),
    )


def _last_kept_step(session: Session, job: JobRow) -> int | None:
    """Return the last checkpoint's step. With none, return 0 if step 0 was validated under the current grader."""
    if step := checkpoints.committed_step(session, job):
        return step
    start = events.metrics_of_step(session, job, 0)
    return 0 if start and start.data.get("grader_version", 1) == job.grader_version else None


def _input_key(session: Session, job: JobRow, name: str) -> str | None:
    keys = {input_name: file.blob_key for input_name, (file, _) in _files(session, job).items()}
    keys |= bundles.input_keys(job.tenant_id, *tasks.graders(job), environments=tasks.environments(job))
    if job.start_adapter_id:
        start = session.get_one(AdapterRow, job.start_adapter_id)
        keys |= {f"start/{file}": start.blob_prefix + file for file in ADAPTER_FILES}
    if checkpoint := checkpoints.last_adapter(session, job):
        keys |= {f"checkpoint/{file}": checkpoint.blob_prefix + file for file in CHECKPOINT_FILES}
    return keys.get(name)


def _heartbeat_reply(session: Session, job: JobRow, attempt: AttemptRow, _: object) -> HeartbeatReply:
    if job.cancel_requested_at:
        return HeartbeatReply(commands=["cancel"])
    reply = HeartbeatReply(commands=["pause"] if job.paused_for else [])
    # A runner that waits for a grader or for a step is not talking to its replica, and would hear too late from it.
    if (replica := replicas.replica_of(session, attempt)) and replica.evicted_at:
        reply.commands.append("preempt")
    return reply


def _record_event(platform: Platform, session: Session, job: JobRow, attempt: AttemptRow, report: EventReport) -> None:
    """Store an event. A step's metrics also advance the job's step, and feed its alarms and its time estimate."""
    step = report.data.get("step")
    if report.type != "metrics" or not isinstance(step, int):
        events.record(session, job, report)
        return
    job.step = min(max(step, 0), job.total_steps or 0)
    if job.grader:
        report.data.update(grader=job.grader["name"], grader_version=job.grader_version)
        earlier = events.metrics_of_step(session, job, step)
        # A new grader repeats the validation at step 0. Clients that follow the job must see its result as a new event.
        if earlier and earlier.data.get("grader_version", 1) != job.grader_version:
            events.discard(earlier)
    metering.note_step(job, attempt, events.record(session, job, report), report.work)
    alarms.observe(session, job, report.data | {"step": job.step})
    if report.work:
        estimates.refine(platform.settings, session, job, attempt, report.work)


def _record_rollouts(platform: Platform, session: Session, job: JobRow, reports: GroupReports) -> None:
    attempt = attempts.current(session, job.id)
    assert attempt  # only a live attempt may write
    rollouts.store(session, job, attempt.id, reports.groups, platform.settings.rollout_megabytes * 2**20)


def _on_end(platform: Platform, lease: Lease[JobRow], attempt: AttemptRow, ending: Ending) -> None:
    """Bill or refund the time since the last checkpoint, and move the job to its next status."""
    with platform.db.read() as session:
        # A runner exits when it hears of a cancellation, which may be newer than the lease's copy of the job.
        if session.get_one(JobRow, lease.row.id).cancel_requested_at:
            ending = Ending("stopped")
    with attempts.closing(lease, attempt, ending) as (session, job, attempt):
        # A Tinker model loses no step, since its next runner replays those that no checkpoint has.
        checkpoint_step = job.step if job.tinker_model_id else checkpoints.committed_step(session, job)
        replica = replicas.replica_of(session, attempt)
        transition = after_attempt(job, attempt, ending, checkpoint_step, platform.settings.max_retries, replica)
        goes_on = transition.status not in FINISHED
        if transition.billed:
            bill = metering.bill_pause if goes_on else metering.bill_training
            bill(session, job, attempt)
        if goes_on or (transition.error and not transition.billed):
            refunded_micros = metering.refund_judges(session, job, attempt)
            if goes_on:
                budgets.explain_room_left(session, job, attempt, refunded_micros)
        # A trainer goes on even after a failure, and its step counts only once its checkpoint is committed.
        if goes_on or job.method == "external":
            rewind(session, job, checkpoint_step, attempt.id)
        if transition.too_large_to_share:
            job.too_large_to_share = True
        elif transition.retry:
            job.failures += ending.reason != "interrupted"
        if replica:
            job.lost_replicas += losses.crashed_while_shared(replica)
            wake(session.get_one(TrainingPoolRow, replica.owner_id))  # the replica may now be due to stop
        apply_transition(session, job, transition)
        if transition.total_steps:
            estimates.announce(platform.settings, session, job)


def _files(session: Session, job: JobRow) -> dict[str, tuple[FileRow, Dataset]]:
    return tasks.files(session, job.tenant_id, stored_request.request_of(job)) if job.training_file_id else {}


def _output_prefix(job: JobRow, attempt: AttemptRow, step: int) -> str:
    return f"{job.blob_prefix}{attempt.id}/{step}/"


# Both run on a CPU. Admission writes only its result, and may call the job's environments but not its graders.
ADMISSION = WorkloadKind(
    JobRow,
    "tunery.runner admit",
    _spec,
    _input_key,
    _on_end,
    heartbeat_reply=_heartbeat_reply,
    call_targets=tasks.environments,
)
TRAINING = replace(
    ADMISSION,
    command="tunery.runner train",
    is_billable=lambda runner, beat: not (beat.held_up or shares.is_by_share(runner)),
    pool_access=replicas.access,
    next_step=steps.next_request_json,
    call_targets=lambda job: [*tasks.environments(job), *singles(*tasks.graders(job))],
    works_ahead=lambda job: job.max_staleness > 0,
    store_output=store_output,
    commit_checkpoint=commit_checkpoint,
    record_event=_record_event,
    record_rollouts=_record_rollouts,
)
