"""Pure functions that decide what the end of a replica means for the jobs that were on it."""

from dataclasses import replace

from tunery.core.attempts import Ending
from tunery.core.tables import AttemptRow
from tunery.schemas.attempts import Result
from tunery.schemas.jobs import JobError

# The errors that a job might not meet on a replica of its own. `does_not_fit` is for too little memory or disk.
MEMORY_ERRORS = ("out_of_memory", "does_not_fit")


def reported_error(replica: AttemptRow) -> JobError | None:
    return Result.model_validate(replica.result or {}).error if replica.ended_at else None


def crashed_while_shared(replica: AttemptRow) -> bool:
    """Return whether a shared replica failed at work, which any of its jobs, or none, may have caused."""
    has_failed = replica.end_reason == "crashed" or reported_error(replica)
    return bool(has_failed and replica.engine_port and not replica.sole_job_id)


def error_of_jobs(replica: AttemptRow) -> JobError | None:
    """Return the error that a replica's jobs fail with, since another replica like it would only repeat it."""
    return None if crashed_while_shared(replica) else reported_error(replica)


def ending_of_runners(replica: AttemptRow) -> Ending:
    """Return how the attempts on a replica end, now that the replica has ended.

    A crash counts as a job's own if the job had the replica to itself. So does a crash while the model loads, or the
    job would wait for ever for a model that cannot be loaded.
    """
    ending = Ending(**replica.ending) if replica.ending else Ending("interrupted")
    if error := error_of_jobs(replica):
        return Ending("crashed", error.message, error.code)
    if crashed_while_shared(replica):
        # The detail is left out, since it may quote another tenant's data.
        return Ending("interrupted", "the shared machine that it trained on failed")
    if ending.reason == "crashed":
        return ending
    return replace(ending, reason="interrupted", detail=ending.detail or "its machine was stopped")
