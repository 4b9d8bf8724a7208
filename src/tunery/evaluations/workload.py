"""An evaluation's workload, which has each model answer the rows of a file and grades the answers."""

from typing import Any

from sqlmodel import Session

from tunery.core import attempts, record_sizes
from tunery.core.attempts import Ending
from tunery.core.errors import ApiError
from tunery.core.ids import new_id
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.core.workloads.kinds import WorkloadKind, stored_error
from tunery.evaluations.answers import in_brief
from tunery.evaluations.comparisons import summarise
from tunery.evaluations.failures import fatal_error
from tunery.evaluations.service import STOPPED, outcomes
from tunery.evaluations.tables import AnswersRow, EvaluationRow
from tunery.files.tables import FileRow
from tunery.grading.saved import bundles
from tunery.schemas.attempts import EvaluationSpec, Result
from tunery.schemas.evaluations import AnswersReport, EvaluationSettings
from tunery.schemas.graders import singles
from tunery.schemas.jobs import JobError
from tunery.trainer_jobs.jobs.references import set_holds


def finish(session: Session, row: EvaluationRow, error: JobError | None) -> None:
    """Give the evaluation its final status, and let go of the file and the adapters that it kept from deletion."""
    row.status = "failed" if error else "succeeded"
    row.error = stored_error(error) if error else None
    set_holds(session, row.id)


def finish_stopped(platform: Platform, lease: Lease[EvaluationRow]) -> None:
    """End an evaluation that was asked to stop and has no workload, with results for the rows that it answered."""
    results, _ = _results(platform, lease.row) if lease.row.rows_done else (None, None)
    with lease.write() as (session, row):
        row.results = results
        finish(session, row, STOPPED)


def _results(platform: Platform, row: EvaluationRow) -> tuple[list[dict[str, Any]] | None, JobError | None]:
    """Return each model's results on the rows answered so far, or else the error that leaves it without any."""
    settings = EvaluationSettings(**row.settings)
    with platform.db.read() as session:
        by_model = outcomes(session, row)
    if failure := fatal_error(settings.models, by_model):
        return None, failure
    results = [  # each model is compared with the first
        summarise(model, model_outcomes, by_model[0], list(settings.guard_rails)).model_dump()
        for model, model_outcomes in zip(settings.models, by_model, strict=True)
    ]
    return results, None


def _spec(platform: Platform, session: Session, row: EvaluationRow, _: AttemptRow) -> EvaluationSpec:
    return EvaluationSpec(
        settings=row.settings,
        file=session.get_one(FileRow, row.file_id).dataset,
        rows_done=row.rows_done,
        allow_unconfined_graders=platform.settings.allow_unconfined_graders,
    )


def _input_key(session: Session, row: EvaluationRow, name: str) -> str | None:
    if name == "file":
        return session.get_one(FileRow, row.file_id).blob_key
    settings = EvaluationSettings(**row.settings)
    return bundles.input_keys(row.tenant_id, *settings.graders, environments=[settings.environment]).get(name)


def _call_targets(row: EvaluationRow) -> list[object]:
    settings = EvaluationSettings(**row.settings)
    return [*singles(*settings.graders), *settings.models, settings.environment]


def _record_answers(session: Session, row: EvaluationRow, report: AnswersReport) -> None:
    """Store the answers to the file's next row.

    Rows must come in order, so that a retry can start after the last stored row and ask nothing twice.
    """
    if report.number > row.rows_done + 1 or len(report.outcomes) != len(row.settings["models"]):
        raise ApiError(409, "That is not the evaluation's next row.")
    if report.number > row.rows_done:  # otherwise the workload is repeating a report whose reply was lost
        fields = report.model_dump(mode="json", exclude={"total"})
        fields["brief_outcomes"] = [in_brief(outcome) for outcome in report.outcomes]
        answers = AnswersRow(id=new_id("evalrow-"), tenant_id=row.tenant_id, evaluation_id=row.id, **fields)
        session.add(answers)
        if not row.deleted_at:
            record_sizes.add(session, "evaluations", row, record_sizes.size_of(answers))
        row.rows_done = report.number
        row.total_rows = report.total
        row.failures = 0


def _on_end(platform: Platform, lease: Lease[EvaluationRow], attempt: AttemptRow, ending: Ending) -> None:
    """Finish the evaluation if every row is answered or it cannot go on. Otherwise queue it for a retry."""
    results, failure = _results(platform, lease.row) if lease.row.rows_done == lease.row.total_rows else (None, None)
    with attempts.closing(lease, attempt, ending) as (session, row, attempt):
        row.status = "queued"
        if row.error:  # it has been asked to stop, which the reconciler's next step completes
            return
        row.results = results
        finished_early = ending.reason == "finished" and row.rows_done != row.total_rows
        row.failures += ending.reason == "crashed" or finished_early
        error = Result.model_validate(attempt.result or {}).error or failure
        code = ending.failure_code(row.failures, platform.settings.max_retries)
        if results or error:
            finish(session, row, error)
        elif code or ending.reason == "stopped":
            message = f"The evaluation stopped because {ending.detail or 'it ended without answering every row'}."
            finish(session, row, JobError(code=code or "workload_failed", message=message))


EVALUATION = WorkloadKind(
    EvaluationRow,
    "tunery.runner evaluate",
    _spec,
    _input_key,
    _on_end,
    call_targets=_call_targets,
    record_answers=_record_answers,
)
