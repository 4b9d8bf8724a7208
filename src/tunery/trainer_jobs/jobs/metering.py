"""Bills a job's training time, and refunds what was spent on model judges for steps that were then lost.

Time is billed as GPUs times seconds. With `max_staleness`, a runner also samples and grades for steps that come after
its checkpoint, and says which step each piece of work is for. It is believed only as far as it may work ahead: whatever
it had used when it reported step k was for step k + 1 + `max_staleness` at the latest.
"""

import math
from functools import partial

from sqlalchemy import func, or_
from sqlmodel import Session, col, select

from tunery.billing import adjustments, ledger, tariffs
from tunery.billing.ledger import Charge
from tunery.billing.tables import MILLION, LedgerRow
from tunery.catalog import service as catalog
from tunery.core.tables import AttemptRow
from tunery.schemas.attempts import Manifest
from tunery.schemas.billing import AdjustmentRequest
from tunery.schemas.estimates import Work
from tunery.trainer_jobs.checkpoints import service as checkpoints
from tunery.trainer_jobs.jobs import events
from tunery.trainer_jobs.jobs.tables import EventRow, JobRow
from tunery.trainer_jobs.pools.shares import is_by_share


def note_step(job: JobRow, attempt: AttemptRow, metrics: EventRow, work: Work | None) -> None:
    """Record what billing needs to know of a step that a job which works ahead has just reported."""
    if not (job.max_staleness and is_by_share(attempt)):
        return
    metrics.share_seconds = attempt.observed_seconds
    if job.step == 0 and work and work.validation:  # it is kept with no checkpoint, so no save reports its time
        attempt.saved_seconds = max(attempt.saved_seconds or 0, sum(work.validation.working_seconds))


def bill_checkpoint(session: Session, job: JobRow, attempt: AttemptRow, manifest: Manifest) -> None:
    """Bill the time of the steps that a checkpoint keeps.

    That leaves out a later step that was dropped and will be run again, the steps that ran during the upload, and on
    a shared pool the sampling for later steps.
    """
    if is_by_share(attempt):
        kept = _saved_share(attempt) - manifest.dropped_seconds
        bill_until(session, job, attempt, max(kept, _least_share(session, job, attempt, manifest.step)))
    else:
        attempt.observed_seconds -= min(manifest.dropped_seconds, attempt.observed_seconds)
        bill_until(session, job, attempt, attempt.observed_seconds - manifest.later_seconds)


def _saved_share(attempt: AttemptRow) -> float:
    return min(attempt.saved_seconds or 0, attempt.observed_seconds)


def _least_share(session: Session, job: JobRow, attempt: AttemptRow, step: int) -> float:
    """Return how much of the attempt's share cannot have been for the steps after `step`, whatever its runner says."""
    if step == job.total_steps:
        return attempt.observed_seconds
    settled_step = step - job.max_staleness - 1
    if not job.max_staleness or settled_step < 1:
        return 0
    settled = events.metrics_of_step(session, job, settled_step)
    if not settled:
        return attempt.observed_seconds
    return (settled.share_seconds or 0) if settled.created_at >= attempt.created_at else 0


def bill_pause(session: Session, job: JobRow, attempt: AttemptRow) -> None:
    """Bill what is left of the time of an attempt that has paused, except its sampling for later steps."""
    if not (job.max_staleness and is_by_share(attempt)):
        bill_training(session, job, attempt)
    elif not checkpoints.committed_step(session, job):  # otherwise its checkpoints have billed all that is kept
        bill_until(session, job, attempt, _saved_share(attempt))


def bill_training(session: Session, job: JobRow, attempt: AttemptRow) -> None:
    """Bill all of the attempt's time that is not billed yet.

    This is called when the job ends or its payer changes, but not after a crash: the steps since the last
    checkpoint will be run again, and must not be paid for twice.
    """
    if not is_billed_by_operation(job, attempt):
        bill_until(session, job, attempt, attempt.observed_seconds)


def is_billed_by_operation(job: JobRow, attempt: AttemptRow) -> bool:
    """Return whether each operation's share is billed with its result. The rest of the attempt's time is replay."""
    return bool(job.tinker_model_id) and is_by_share(attempt)


def unbilled_gpu_seconds(job: JobRow, attempt: AttemptRow) -> float:
    """Return the time that an attempt has used and not been billed for, times its GPUs."""
    if is_billed_by_operation(job, attempt):
        return 0
    return max(0, attempt.observed_seconds - attempt.billed_seconds) * attempt.billed_gpus


def billed_gpu_seconds(session: Session, job: JobRow) -> int:
    """Return the time that a job has been billed for, with each attempt's seconds times that attempt's GPUs."""
    total = func.sum(col(AttemptRow.billed_seconds) * col(AttemptRow.billed_gpus))
    return session.exec(select(total).where(AttemptRow.owner_id == job.id)).one() or 0


def bill_until(session: Session, job: JobRow, attempt: AttemptRow, until: float) -> None:
    """Bill the attempt's first `until` seconds, less those that have been billed, once for each of its GPUs."""
    # Shares are rounded down, or together they could come to more than their replica's time.
    end = math.floor(until) if is_by_share(attempt) else math.ceil(until)
    if attempt.kind != "train" or end <= attempt.billed_seconds:
        return
    entry = catalog.get(session, job.base_model_id)
    spans = tariffs.for_model(session, entry).split_by_rate("training_seconds", attempt.billed_seconds, end)
    charge = partial(Charge, job.tenant_id, "training_seconds", model=entry.id, key_id=job.key_id, job_id=job.id)
    charges = [charge(f"{attempt.id}:{start}", seconds * attempt.billed_gpus, rate) for start, seconds, rate in spans]
    ledger.append(session, charges)
    attempt.billed_seconds = end


def refund_judges(session: Session, job: JobRow, attempt: AttemptRow) -> int:
    """Refund the attempt's judges' tokens for the steps that are not kept, and return the amount in micro-dollars.

    They were charged as used. They are those since the last kept step ended, and those that were used ahead of it.
    """
    kept_step = checkpoints.committed_step(session, job)
    kept_until = _end_of_saved_steps(session, job, kept_step)
    since = _start_of_work_ahead(session, job, kept_step, kept_until)
    tokens_by_rate = select(LedgerRow.rate, func.sum(LedgerRow.quantity)).where(
        LedgerRow.tenant_id == job.tenant_id,
        LedgerRow.created_at >= max(attempt.created_at, since),
        or_(col(LedgerRow.created_at) >= kept_until, col(LedgerRow.step) > kept_step),
        LedgerRow.job_id == job.id,
        # With IN instead of LIKE, the database would read all of the tenant's entries for those meters.
        col(LedgerRow.meter).like("%tokens"),
    )
    rows = session.exec(tokens_by_rate.group_by(col(LedgerRow.rate)))
    cost = sum(rate * int(tokens) for rate, tokens in rows)  # in millionths of a micro-dollar
    reason = "Judges' tokens for steps that were lost when training was interrupted"
    request = AdjustmentRequest(amount_micros=-cost // MILLION, reason=reason, job_id=job.id)
    adjustments.record(session, job.tenant_id, f"refund-{attempt.id}", request, job.key_id)
    return -request.amount_micros


def _end_of_saved_steps(session: Session, job: JobRow, kept_step: int) -> float:
    """Return when the last checkpoint's step ended. With no checkpoint, return when step 0 did, or else 0.

    A runner reports a step after all of that step's calls to judges. The checkpoint itself may be made much later: a
    preempted runner saves the step before the one that it drops. Step 0 needs no checkpoint: its validation is kept
    once it is reported, and is run again only for a new grader.
    """
    checkpoint = checkpoints.last_adapter(session, job)
    end = events.metrics_of_step(session, job, kept_step) or checkpoint
    return end.created_at if end else 0


def _start_of_work_ahead(session: Session, job: JobRow, kept_step: int, kept_until: float) -> float:
    """Return the earliest time at which the runner may have called a judge for a step after `kept_step`."""
    if not job.max_staleness:
        return kept_until
    settled_step = kept_step - job.max_staleness - 1
    if settled_step < 1:
        return 0
    settled = events.metrics_of_step(session, job, settled_step)
    return min(settled.created_at, kept_until) if settled else kept_until
