"""The operations of `client.jobs` that work on a job's stored rollouts.

A rollout is one answer that was sampled in training, with its score. A group is the rollouts for one prompt.
"""

import os
import shutil
import tempfile
from pathlib import Path
from typing import TypedDict, Unpack

from tunery.schemas.base import Deleted
from tunery.schemas.jobs import Job
from tunery.schemas.marks import Label, Mark
from tunery.schemas.rollouts import Only, Rescoring, Rollout, Sort, Split
from tunery.sdk.errors import TuneryError
from tunery.sdk.grader_source import GraderLike
from tunery.sdk.grader_source.sending import prepare_grader
from tunery.sdk.jobs import job_path
from tunery.sdk.transport.plans import Plan, Request, fetch, fetch_all


class RolloutOptions(TypedDict, total=False):
    sort: Sort
    step: int | None
    split: Split
    group: str | None
    task: str | None
    first_step: int | None
    last_step: int | None
    only: Only | None
    grader_version: int | None


def list_rollouts(job: Job | str, *, limit: int | None = None, **which: Unpack[RolloutOptions]) -> Plan[list[Rollout]]:
    """List the job's rollouts, by default in whole groups with the latest step first.

    To list them by score, set `sort` to "highest" or "lowest". To list those that raised an alarm, pass its event's
    filter, as in `jobs.rollouts(job, **event.data["rollouts"])`.
    """
    return fetch_all(Rollout, job_path(job, "rollouts"), limit, **which)


def export_rollouts(
    job: Job | str, path: str | os.PathLike[str], *, limit: int | None = None, **which: Unpack[RolloutOptions]
) -> Plan[Path]:
    """Save the job's rollouts to a new file: as CSV if its name ends in .csv, and otherwise as JSONL."""
    target = Path(path)
    if target.exists():
        raise TuneryError(f"{target} exists. Choose another name, or remove it.")
    query = {**which, "limit": limit, "format": "csv" if target.suffix.lower() == ".csv" else "jsonl"}
    with tempfile.TemporaryFile() as spool:
        yield Request("GET", job_path(job, "rollouts", "export"), query, save_to=spool)
        spool.seek(0)
        with target.open("xb") as file:
            shutil.copyfileobj(spool, file)
    return target


def rescore(
    job: Job | str, grader: GraderLike, *, step: int | None = None, groups: int = 32, task: str | None = None
) -> Plan[Rescoring]:
    """Preview how another grader would have scored the latest groups. Nothing is changed."""
    body = {"grader": (yield from prepare_grader(grader)), "step": step, "groups": groups, "task": task}
    return (yield from fetch(Rescoring, Request("POST", job_path(job, "rescore"), json=body)))


def set_mark(job: Job | str, rollout_id: str, label: Label) -> Plan[Mark]:
    """Mark a rollout as a "good" or "bad" example, for use when you audit a grader."""
    return fetch(Mark, Request("PUT", job_path(job, "marks", rollout_id), json={"label": label}))


def delete_mark(job: Job | str, rollout_id: str) -> Plan[Deleted]:
    return fetch(Deleted, Request("DELETE", job_path(job, "marks", rollout_id)))


def list_marks(job: Job | str) -> Plan[list[Mark]]:
    """List the job's marked rollouts, including those of the jobs that it was forked from, newest first."""
    return fetch_all(Mark, job_path(job, "marks"))
