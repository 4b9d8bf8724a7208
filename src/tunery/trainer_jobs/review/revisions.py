"""Changes an unfinished job: pauses or resumes it, sets its budget, or revises its graders."""

from collections.abc import Callable, Mapping

from pydantic_core import to_json
from sqlmodel import Session, col, select

from tunery.accounts.callers import Caller
from tunery.core import attempts, record_sizes
from tunery.core.errors import ApiError
from tunery.core.leases import wake
from tunery.core.platform import Platform
from tunery.core.scope import get_owned
from tunery.grading.saved import pinning
from tunery.schemas.base import InvalidInputError, Page
from tunery.schemas.graders import AnyGrader
from tunery.schemas.jobs import GraderChanges, GraderVersion, Job
from tunery.trainer_jobs.checkpoints import service as checkpoints
from tunery.trainer_jobs.jobs import budgets, events, tasks
from tunery.trainer_jobs.jobs.service import describe
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.trainer_jobs.review import alarms
from tunery.trainer_jobs.review.tables import FormerGraderRow


def request_pause(platform: Platform, tenant_id: str, job_id: str) -> None:
    """Pause the job until it is resumed.

    The request replaces a reason that could lapse by itself: any of a trainer's, which its next step clears, and an
    alarm's before the job has stopped, which a crash can withdraw.
    """
    with platform.db.write() as session:
        job = _unfinished(session, tenant_id, job_id, "pause")
        if job.status == "paused" and job.paused_for:
            if job.method != "external" or job.paused_for == "request":
                return
            events.say(session, job, "The trainer is paused, and takes no step until it is resumed.")
        job.paused_for = "request"
        wake(job)


def request_resume(
    platform: Platform,
    tenant_id: str,
    job_id: str,
    graders: Mapping[str | None, AnyGrader] | None,
    expected_version: int | None = None,
    caller: Caller | None = None,
    expected_step: int | None = None,
) -> None:
    """Let the job continue, with any revised `graders`, by task. Resuming a job that is not paused is harmless.

    The graders must come from `rescoring.check_revisions`, which pins them and checks that they load.
    The `caller` who resumes the job may become its payer: see `budgets.assign_payer`.
    """
    with platform.db.write() as session:
        job = _unfinished(session, tenant_id, job_id, "resume")
        changed = {
            task: grader
            for task, grader in (graders or {}).items()
            if pinning.to_json(grader) != pinning.to_json(tasks.named(job, task).grader)
        }
        # A request that is sent again, after its reply was lost, finds the version that it made itself.
        is_repeat = graders and not changed and expected_version == job.grader_version - 1
        if expected_version not in (None, job.grader_version) and not is_repeat:
            message = (
                f"The job's grader is now version {job.grader_version}, not {expected_version}, so nothing was "
                "changed. Read that version, and then try again."
            )
            raise ApiError(409, message, "expected_grader_version", "grader_changed")
        if job.paused_for and expected_step not in (None, job.step):
            message = (
                f"The job went on from step {expected_step}, and has paused again at step {job.step}. "
                "It was not resumed. See why it paused, and then resume it."
            )
            raise ApiError(409, message, "expected_step", "paused_again")
        if changed:
            if job.status != "paused":
                raise ApiError(
                    409, f"The job is {job.status}. Its grader can change only while it is paused.", "grader"
                )
            _revise(session, job, changed)
        has_new_payer = caller and (job.paused_for or changed) and budgets.assign_payer(session, job, caller)
        if has_new_payer and job.status == "running":  # its steps since the last checkpoint cannot be billed yet
            message = "The job is still pausing, and resuming it changes which key pays. Resume it once it has paused."
            raise ApiError(409, message, code="still_pausing")
        if job.paused_for and (error := budgets.refusal(session, job, attempts.current(session, job.id))):
            raise error
        job.paused_for = None
        wake(job)


def check_each(
    changes: GraderChanges, check: Callable[[str | None, AnyGrader], AnyGrader]
) -> dict[str | None, AnyGrader]:
    """Return what `check` makes of each revised grader, by task. An error in one of `graders` names its task."""
    checked = {}
    for task, grader in changes.revised.items():
        try:
            checked[task] = check(task, grader)
        except (ApiError, InvalidInputError) as error:
            status, code = (error.status, error.code) if isinstance(error, ApiError) else (400, None)
            if not changes.graders or status not in (400, 404):
                raise
            problem = error.message.removeprefix("grader: ").removeprefix("task: ")
            raise ApiError(status, f"graders.{task}: {problem}", f"graders.{task}", code) from None
    return checked


def set_budget(platform: Platform, caller: Caller, job_id: str, micros: int | None) -> Job:
    """Set or remove the job's budget. A job that paused for its old budget stays paused until it is resumed."""
    with platform.db.write() as session:
        job = _unfinished(session, caller.tenant_id, job_id, "be given a budget")
        is_raised = job.budget_micros is not None and (micros is None or micros > job.budget_micros)
        is_paused = job.status == "paused" and job.paused_for  # whoever resumes the job then pays for it
        if is_raised and job.key_id != caller.key_id and not is_paused:
            caller.require_scope("full", "Raising the budget of another key's job before it has paused")
        job.budget_micros = micros
        return describe(session, job)


def list_grader_versions(platform: Platform, tenant_id: str, job_id: str) -> Page[GraderVersion]:
    """List the job's graders, oldest first. A grader that was replaced before it scored a step is left out."""
    with platform.db.read() as session:
        job = get_owned(session, JobRow, tenant_id, job_id)
        former = select(FormerGraderRow).where(FormerGraderRow.job_id == job_id).order_by(col(FormerGraderRow.version))
        versions = []
        first = 1
        for row in session.exec(former):
            if row.last_step >= first:
                versions.append(
                    GraderVersion(version=row.version, first_step=first, last_step=row.last_step, grader=row.grader)
                )
            first = row.last_step + 1
    in_use = GraderVersion(version=job.grader_version, first_step=first, last_step=None, grader=job.grader)
    return Page.of([*versions, in_use] if job.grader else [])


def _unfinished(session: Session, tenant_id: str, job_id: str, action: str) -> JobRow:
    """Return the job, or raise a 400 that says it cannot do `action` because it has ended or is being cancelled."""
    job = get_owned(session, JobRow, tenant_id, job_id)
    if job.finished_at or job.cancel_requested_at:
        ended = job.status if job.finished_at else "cancelled"
        advice = "Create a new trainer from its checkpoint" if job.method == "external" else "Fork it"
        raise ApiError(400, f"The job's status is {ended}, so it cannot {action}. {advice} to go on.", code="finished")
    return job


def _revise(session: Session, job: JobRow, graders: Mapping[str | None, AnyGrader]) -> None:
    """Make these graders, together, the next version, which scores every step after the last checkpoint."""
    step = checkpoints.committed_step(session, job)
    session.add(FormerGraderRow(job_id=job.id, version=job.grader_version, last_step=step, grader=job.grader))
    job.grader_version += 1
    for task, grader in graders.items():
        tasks.replace_grader(job, task, grader)
        alarms.clear_history(job, tasks.named(job, task).name)
        which = f"the grader of {task}" if task else "the grader"
        events.say(session, job, f"From step {step + 1} {which} is version {job.grader_version}, {grader.name}.")
    record_sizes.add(session, "jobs", job, record_sizes.ROW_BYTES + len(to_json(job.grader)))
    tasks.hold_inputs(session, job)
