"""Chooses a job's best model: its best checkpoint, or the model that it started from if that did better."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sqlmodel import Session, col, select

from tunery.catalog import service as catalog
from tunery.serving.adapters.tables import AdapterRow
from tunery.trainer_jobs.checkpoints import service as checkpoints
from tunery.trainer_jobs.checkpoints.tables import CheckpointRow
from tunery.trainer_jobs.jobs.tables import EventRow, JobRow

_EVALUATION_SCORE = "full_valid_evaluation_score"
# The metrics that can decide between two models, in order of precedence, each with its name in a message.
_MEASURES = {
    _EVALUATION_SCORE: "evaluation score",
    "full_valid_mean_reward": "validation reward",
    checkpoints.VALIDATION_LOSS: "validation loss",
}


@dataclass(frozen=True)
class Comparison:
    """The best checkpoint's result in validation, beside that of the job's starting model at step 0."""

    metric: str
    start: float
    checkpoint: float | None  # None if the evaluation grader could not score the checkpoint

    @property
    def gain(self) -> float:
        """How much better the checkpoint did. It is negative if the checkpoint did worse, or got no score."""
        if self.checkpoint is None:
            return -math.inf
        rise = self.checkpoint - self.start
        return -rise if self.metric == checkpoints.VALIDATION_LOSS else rise

    def __str__(self) -> str:
        since = "no checkpoint has one" if self.checkpoint is None else f"at best {self.checkpoint:.3g} since"
        return f"the {_MEASURES[self.metric]} was {self.start:.3g} at step 0, and {since}"


@dataclass(frozen=True)
class Best:
    """A job's best model, if any checkpoint was validated, and the comparison with the start, if one is possible."""

    model: str | None = None
    comparison: Comparison | None = None
    start: str | None = None  # the model at step 0, unless it has been deleted

    @property
    def beat_start(self) -> bool | None:
        return self.comparison.gain > 0 if self.comparison else None


def best_of(session: Session, job: JobRow) -> Best:
    """Return the job's best model. A checkpoint that only equals the start is named, but has not beaten the start."""
    return best_of_each(session, [job])[job.id]


def best_of_each(session: Session, jobs: Sequence[JobRow]) -> dict[str, Best]:
    """Return the best model of each of these jobs, by the job's id, in the same few queries however many they are."""
    job_ids = [job.id for job in jobs]
    kept = defaultdict(list)
    query = select(CheckpointRow).where(col(CheckpointRow.job_id).in_(job_ids), col(CheckpointRow.deleted_at).is_(None))
    for row in session.exec(query):
        kept[row.job_id].append(row)
    winners = {job_id: ranked[0] for job_id, rows in kept.items() if (ranked := checkpoints.ranked(rows))}
    step_zero = select(EventRow).where(col(EventRow.job_id).in_(winners), EventRow.key == "metrics-0")
    starts = {event.job_id: event for event in session.exec(step_zero)}
    adapter_ids = {*(row.adapter_id for row in winners.values()), *(job.start_adapter_id for job in jobs)}
    # For as long as this holds the adapters, the session finds each of them without a query.
    _adapters = session.exec(select(AdapterRow).where(col(AdapterRow.id).in_(adapter_ids))).all()
    return {job.id: _choose(session, job, winners.get(job.id), starts.get(job.id)) for job in jobs}


def _choose(session: Session, job: JobRow, checkpoint: CheckpointRow | None, start: EventRow | None) -> Best:
    """Choose between a job's best checkpoint and its starting model, whose metrics are in the event `start`."""
    start_model = starting_model(session, job) if start_exists(session, job) else None
    if not checkpoint:
        return Best(start=start_model)
    comparison = _compare_with_start(start, checkpoint)
    if comparison and comparison.gain < 0 and start_model:
        return Best(start_model, comparison, start_model)
    return Best(session.get_one(AdapterRow, checkpoint.adapter_id).model, comparison, start_model)


def start_exists(session: Session, job: JobRow) -> bool:
    """Return whether the model at step 0 still exists. A starting adapter may be deleted once the job has ended."""
    return not (job.start_adapter_id and session.get_one(AdapterRow, job.start_adapter_id).deleted_at)


def starting_model(session: Session, job: JobRow) -> str:
    """Return the name of the model at step 0. `job.model` would not do, since it may be an alias that has moved."""
    if job.start_adapter_id:
        return session.get_one(AdapterRow, job.start_adapter_id).model
    return catalog.name_of(job.base_model_id)


def _compare_with_start(start: EventRow | None, checkpoint: CheckpointRow) -> Comparison | None:
    """Compare by the evaluation score if step 0 has one, and otherwise by the metric that ranked the checkpoint.

    A checkpoint whose answers the evaluation grader cannot read may have hacked its reward, so the reward cannot stand
    in for its score. Nor can rewards from two versions of the grader be compared.
    """
    if start and isinstance(score := start.data.get(_EVALUATION_SCORE), int | float):
        return Comparison(_EVALUATION_SCORE, score, checkpoint.metrics.get(_EVALUATION_SCORE))
    metric = next(name for name in _MEASURES if name in checkpoint.metrics)
    if not start or not isinstance(start.data.get(metric), int | float):
        return None
    if metric == "full_valid_mean_reward" and start.data.get("grader_version", 1) != checkpoint.grader_version:
        return None
    return Comparison(metric, start.data[metric], checkpoint.metrics[metric])
