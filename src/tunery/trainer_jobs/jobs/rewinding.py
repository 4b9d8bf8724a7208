"""Takes a job back to its last checkpoint, and discards what it reported of the steps that will be run again."""

from sqlmodel import Session

from tunery.schemas.attempts import EventReport
from tunery.schemas.jobs import DISCARDED_FROM
from tunery.trainer_jobs.estimates import service as estimates
from tunery.trainer_jobs.jobs import events
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.trainer_jobs.review import alarms, rollouts


def rewind(session: Session, job: JobRow, step: int, attempt_id: str) -> None:
    """Set the job's step, and discard the events, alarms and rollouts of later steps.

    Marks stay, since each is a copy of its rollout and is as good an example as before. An event tells the clients
    that follow the job which of the events that they hold are gone.
    """
    estimates.note_discarded(job, job.step - step)
    job.step = step
    stored_bytes = job.rollout_bytes
    rollouts.remove_after(session, job, step)
    discarded = events.discard_after(session, job, step)
    alarms.withdraw(job, step, [data for data in discarded if "alarm" in data])
    if discarded or job.rollout_bytes < stored_bytes:  # a step's rollouts are stored before it has any event
        message = f"No checkpoint holds the steps after step {step}, so their events and rollouts are discarded."
        report = EventReport(key=f"discarded-{attempt_id}", message=message, data={DISCARDED_FROM: step + 1})
        events.record(session, job, report)
