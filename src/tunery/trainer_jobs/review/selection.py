"""Finds the stored rollouts that pass a `RolloutFilter`, and puts them in its order.

The database filters and sorts by its columns. What needs the inside of a sample is done here, because PostgreSQL
cannot read a field of JSON that holds a NUL, and a model may write one.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from sqlalchemy import exists
from sqlmodel import Session, col
from sqlmodel.sql.expression import SelectOfScalar

from tunery.core.scope import owned
from tunery.graders.text_checks import normalise
from tunery.schemas.rollouts import Only, RolloutFilter, Sort
from tunery.schemas.tool_calls import text_with_calls
from tunery.trainer_jobs.jobs import tasks
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.trainer_jobs.review.tables import PER_STEP, GroupRow, RolloutRow

Sample = dict[str, Any]  # a `SampleReport`, as it is stored

_SCORE_SORTS = ("highest", "lowest", "overrated")
_TESTS: dict[Only | None, Callable[[Sample], Any]] = {
    "errors": lambda sample: sample.get("error"),
    # Earlier releases did not store this error, so any of their validation rollouts may have had one.
    "evaluation_errors": lambda sample: sample.get("evaluation_error", True),
    "cut_off": lambda sample: sample.get("finish_reason") == "length",
}
# The lowest rank comes first.
_RANKS: dict[Sort, Callable[[Sample], float]] = {
    "groups": lambda sample: 0,
    "highest": lambda sample: -sample["score"],
    "lowest": lambda sample: sample["score"],
    "longest": lambda sample: -len(sample["token_ids"]),
    "shortest": lambda sample: len(sample["token_ids"]),
    "overrated": lambda sample: (sample.get("evaluation_score") or 0) - sample["score"],
}


def reads_samples(filters: RolloutFilter) -> bool:
    """Return whether the filter needs `chosen_ids`, because the database cannot apply all of it."""
    return bool(filters.only) or filters.sort not in ("groups", "highest", "lowest")


def matching(job: JobRow, filters: RolloutFilter) -> SelectOfScalar[RolloutRow]:
    """Return a query for the job's rollouts that pass every filter but `only`. A sort by score needs a score."""
    query = owned(RolloutRow, job.tenant_id).where(RolloutRow.job_id == job.id)
    query = query.where(RolloutRow.group_id == filters.group if filters.group else RolloutRow.split == filters.split)
    if filters.only == "evaluation_errors":
        query = query.where(RolloutRow.split == "validation")
    its_group = exists().where(col(GroupRow.id) == RolloutRow.group_id)
    if filters.task:
        # This call refuses a name that is not one of the job's tasks.
        tasks.named(job, filters.task)
        query = query.where(its_group.where(col(GroupRow.task) == filters.task))
    if filters.grader_version:
        query = query.where(its_group.where(col(GroupRow.grader_version) == filters.grader_version))
    for first_step in {filters.step, filters.first_step}:
        if first_step is not None:
            query = query.where(RolloutRow.number >= first_step * PER_STEP)
    for last_step in {filters.step, filters.last_step}:
        if last_step is not None:
            query = query.where(RolloutRow.number < (last_step + 1) * PER_STEP)
    return query.where(col(RolloutRow.score).is_not(None)) if filters.sort in _SCORE_SORTS else query


def chosen_ids(session: Session, job: JobRow, filters: RolloutFilter) -> list[str]:
    """Return the ids of all the rollouts that pass the filter, in its order. Of equals, the oldest comes first."""
    passes = _TESTS.get(filters.only)
    query = matching(job, filters).order_by(col(RolloutRow.number))
    ranks = {}
    answer_hashes = {}
    for row in session.exec(query.execution_options(yield_per=200)):
        if not passes or passes(row.sample):
            ranks[row.id] = _RANKS[filters.sort](row.sample)
        if filters.only == "same_answer":
            shown = text_with_calls(row.sample["answer"], row.sample.get("tool_calls", []))
            answer_hashes[row.id] = hash(normalise(shown))
    ids = sorted(ranks, key=ranks.__getitem__)
    for commonest, _ in Counter(answer_hashes.values()).most_common(1):
        ids = [rollout_id for rollout_id in ids if answer_hashes[rollout_id] == commonest]
    return ids
