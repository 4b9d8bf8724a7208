"""What an evaluation's workload may read and write."""

from sqlmodel import Session

from tunery.core import attempts
from tunery.core.errors import ApiError
from tunery.core.ids import new_id
from tunery.core.leases import wake
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.evaluations.tables import AnswersRow, EvaluationRow
from tunery.files.tables import FileRow
from tunery.grading import bundles
from tunery.schemas.attempts import EvaluationSpec, Result
from tunery.schemas.evaluations import AnswersReport, EvaluationSettings


def evaluation_spec(platform: Platform, session: Session, attempt: AttemptRow) -> EvaluationSpec:
    row = session.get_one(EvaluationRow, attempt.owner_id)
    return EvaluationSpec(
        settings=row.settings,
        file=session.get_one(FileRow, row.file_id).dataset,
        rows_done=row.rows_done,
        allow_unconfined_graders=platform.settings.allow_unconfined_graders,
    )


def input_key(session: Session, attempt: AttemptRow, name: str) -> str:
    row = session.get_one(EvaluationRow, attempt.owner_id)
    settings = EvaluationSettings(**row.settings)
    keys = bundles.input_keys(row.tenant_id, *settings.graders, environments=[settings.environment])
    if not (key := {**keys, "file": session.get_one(FileRow, row.file_id).blob_key}.get(name)):
        raise ApiError(404, "This attempt has no such input.")
    return key


def record_answers(session: Session, attempt: AttemptRow, report: AnswersReport) -> None:
    """Rows come in order, so a workload that replaces this one starts after the last, and asks nothing twice."""
    if not (row := session.get(EvaluationRow, attempt.owner_id)):
        raise ApiError(403, "Only an evaluation's attempt may write this.")
    if report.number > row.rows_done + 1 or len(report.outcomes) != len(row.settings["models"]):
        raise ApiError(409, "That is not the evaluation's next row.")
    if report.number > row.rows_done:  # otherwise a repeat, after a lost reply
        fields = report.model_dump(mode="json", exclude={"total"})
        session.add(AnswersRow(id=new_id("evalrow-"), tenant_id=row.tenant_id, evaluation_id=row.id, **fields))
        row.rows_done, row.total_rows, row.failures = report.number, report.total, 0


def record_result(session: Session, attempt: AttemptRow, result: Result) -> None:
    attempts.conclude(attempt, result)
    wake(session.get_one(EvaluationRow, attempt.owner_id))
