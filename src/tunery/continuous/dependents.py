"""Finds the schedule, promotion or customer's key that depends on an object, which a train key then may not change.

Whoever could change a schedule's grader, or its job, could choose the model that its alias moves to. Each function
returns the dependent's name, worded to begin a sentence, or None.
"""

from collections.abc import Callable, Iterator
from typing import Any

from sqlalchemy import or_
from sqlmodel import Session, col

from tunery.accounts.tables import KeyRow
from tunery.continuous.tables import CycleRow, ScheduleRow
from tunery.core.scope import owned
from tunery.evaluations.promotions.service import UNFINISHED
from tunery.evaluations.promotions.tables import PromotionRow
from tunery.evaluations.tables import EvaluationRow
from tunery.grading.tables import GraderRow
from tunery.schemas.trainers import split_model
from tunery.serving.adapters.tables import TrainerRow
from tunery.trainer_jobs.jobs.tables import JobRow

Json = dict[str, Any]


def of_job(session: Session, tenant_id: str, job_id: str) -> str | None:
    job = session.exec(owned(JobRow, tenant_id).where(JobRow.id == job_id)).first()
    is_scheduled = job and job.created_by and job.created_by["via"] == "schedule"
    return _cycle(session, tenant_id, CycleRow.job_id == job_id) or ("A schedule's history" if is_scheduled else None)


def of_file(session: Session, tenant_id: str, file_id: str) -> str | None:
    made_it = or_(col(CycleRow.training_file_id) == file_id, col(CycleRow.held_out_file_id) == file_id)
    return _cycle(session, tenant_id, made_it)


def of_evaluation(session: Session, tenant_id: str, evaluation_id: str) -> str | None:
    waiting = (row for row in _promotions(session, tenant_id) if row.evaluation_id == evaluation_id)
    promotion = next((f"The promotion of {row.alias}" for row in waiting), None)
    return _cycle(session, tenant_id, CycleRow.evaluation_id == evaluation_id) or promotion


def of_grader(session: Session, tenant_id: str, name: str) -> str | None:
    return _using(session, tenant_id, lambda part: _saved_name(part) == name)


def of_latest_grader(session: Session, tenant_id: str, name: str) -> str | None:
    """Find what would use a new version of a saved grader. A schedule that names a version would not."""
    return _using(session, tenant_id, lambda part: _saved_name(part) == name and not part.get("version"))


def of_endpoint(session: Session, tenant_id: str, name: str) -> str | None:
    return _using(session, tenant_id, lambda part: part.get("endpoint") == name)


def of_trainer(session: Session, tenant_id: str, trainer_id: str) -> str | None:
    """Find what has the trainer as its judge."""
    trainer = _trainer(session, tenant_id, trainer_id)
    return _using(session, tenant_id, lambda part: _names(part.get("model"), trainer)) if trainer else None


def of_trainer_name(session: Session, tenant_id: str, trainer_id: str) -> str | None:
    """Find what calls the trainer by its name, which deleting it would free for another: a judge, or a key."""
    if not (trainer := _trainer(session, tenant_id, trainer_id)):
        return None
    keys = owned(KeyRow, tenant_id).where(col(KeyRow.revoked_at).is_(None))
    limits = session.scalars(keys.with_only_columns(col(KeyRow.models)))
    if any(_names(model, trainer) for models in limits for model in models or []):
        return "An inference key"
    return of_trainer(session, tenant_id, trainer_id)


def _cycle(session: Session, tenant_id: str, condition: Any) -> str | None:
    cycle = session.exec(owned(CycleRow, tenant_id).where(col(CycleRow.ended_at).is_(None), condition)).first()
    return f"The schedule of {cycle.alias}" if cycle else None


def _promotions(session: Session, tenant_id: str) -> list[PromotionRow]:
    return list(session.exec(owned(PromotionRow, tenant_id).where(col(PromotionRow.status).in_(UNFINISHED))))


def _trainer(session: Session, tenant_id: str, trainer_id: str) -> TrainerRow | None:
    return session.exec(owned(TrainerRow, tenant_id).where(TrainerRow.id == trainer_id)).first()


def _names(model: object, trainer: TrainerRow) -> bool:
    name_and_step = split_model(model) if isinstance(model, str) else None
    return name_and_step is not None and name_and_step[0] == trainer.name


def _saved_name(part: Json) -> object:
    return part.get("name") if part.get("type") == "saved" else None


def _using(session: Session, tenant_id: str, is_wanted: Callable[[Json], bool]) -> str | None:
    """Find a schedule or a promotion whose settings have a wanted part, perhaps within a saved grader."""
    for dependent, settings in _deciding_settings(session, tenant_id):
        parts = list(_parts(settings))
        saved = [_definition(session, tenant_id, part) for part in parts if isinstance(_saved_name(part), str)]
        if any(map(is_wanted, [*parts, *_parts(saved)])):
            return dependent
    return None


def _deciding_settings(session: Session, tenant_id: str) -> Iterator[tuple[str, Json]]:
    """Yield the settings that can yet decide where an alias points, each after the name of what has them."""
    for schedule in session.exec(owned(ScheduleRow, tenant_id)).all():
        yield f"The schedule of {schedule.alias}", schedule.settings
    for cycle in session.exec(owned(CycleRow, tenant_id).where(col(CycleRow.ended_at).is_(None))).all():
        yield f"The schedule of {cycle.alias}", cycle.settings
    for promotion in _promotions(session, tenant_id):
        yield f"The promotion of {promotion.alias}", session.get_one(EvaluationRow, promotion.evaluation_id).settings


def _definition(session: Session, tenant_id: str, reference: Json) -> Json:
    """Return the saved grader that a reference means, or an empty one if it has been deleted."""
    versions = owned(GraderRow, tenant_id).where(GraderRow.name == reference["name"])
    if isinstance(reference.get("version"), int):
        versions = versions.where(GraderRow.version == reference["version"])
    row = session.exec(versions.order_by(col(GraderRow.version).desc()).limit(1)).first()
    return row.grader if row else {}


def _parts(value: object) -> Iterator[Json]:
    """Yield every object within a JSON value, at any depth."""
    if isinstance(value, dict):
        yield value
        yield from _parts(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _parts(item)
