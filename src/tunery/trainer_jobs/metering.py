"""Bills a job's training time."""

import math

from sqlmodel import Session

from tunery.billing import ledger
from tunery.core import catalog
from tunery.core.tables import AttemptRow
from tunery.trainer_jobs.tables import JobRow


def bill_training(session: Session, job: JobRow, attempt: AttemptRow) -> None:
    """Bill the observed time that is not billed yet.

    This is called at each checkpoint and when the job ends, but not after a crash: the steps since the
    last checkpoint will be run again, and must not be paid for twice.
    """
    seconds = math.ceil(attempt.observed_seconds) - attempt.billed_seconds
    if attempt.kind != "train" or seconds <= 0:
        return
    charge = ledger.Charge(
        tenant_id=job.tenant_id,
        meter="training_seconds",
        source_key=f"{attempt.id}:{attempt.billed_seconds}",
        quantity=seconds,
        rate=catalog.get(session, job.base_model_id).prices.training_seconds,
        model=catalog.name_of(job.base_model_id),
        key_id=job.key_id,
        job_id=job.id,
    )
    ledger.append(session, [charge])
    attempt.billed_seconds += seconds
