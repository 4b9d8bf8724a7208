"""Reports the workloads that wait for room to store an output.

A large output can be refused by a disk that is not low, and its workload then tries again for as long as it takes. The
wait is recorded on the attempt, so that every server reports it and it ends with the attempt.
"""

import logging
import math
from contextlib import suppress

from sqlalchemy import func
from sqlalchemy.exc import OperationalError
from sqlmodel import Session, col, select

from tunery.core.disk import NoRoomError
from tunery.core.platform import Platform
from tunery.core.reserve_file import MB
from tunery.core.tables import AttemptRow
from tunery.trainer_jobs.jobs import events
from tunery.trainer_jobs.jobs.tables import JobRow

log = logging.getLogger(__name__)

TO_TENANT = "Waiting for room on the server's disk to save a checkpoint. Ask the operator to make room."


def begin(platform: Platform, attempt: AttemptRow, refusal: NoRoomError) -> None:
    """Record that an output was refused, and tell the operator and a job's tenant, once for each wait."""
    if attempt.room_needed:
        return
    # If the database cannot be written, that is reported already, and the workload's next try comes here again.
    with suppress(OperationalError), platform.db.write() as session:
        session.get_one(AttemptRow, attempt.id).room_needed = refusal.needed
        job = session.get(JobRow, attempt.owner_id)
        if job:
            events.say(session, job, TO_TENANT, "warn")
        session.flush()
        megabytes = f"{math.ceil(refusal.needed / MB):,}"
        log.warning(
            "%s waits until %s MB are free, to store its output: %s.", attempt.owner_id, megabytes, refusal.room
        )


def end(platform: Platform, attempt: AttemptRow) -> None:
    """Record that an output was let in, if its workload had been waiting."""
    if attempt.room_needed:
        with platform.db.write() as session:
            session.get_one(AttemptRow, attempt.id).room_needed = None


def most_needed(session: Session) -> int:
    """Return the most free bytes that any workload waits for, or 0 if none waits."""
    return session.exec(select(func.max(AttemptRow.room_needed)).where(col(AttemptRow.ended_at).is_(None))).one() or 0
