"""Launches a workload of any kind, watches it, and stops it when its attempt is over."""

import logging
import time
from dataclasses import replace
from typing import Any

from tunery.core.attempts import LONGEST_COUNTED_GAP, Ending, last_crash_place
from tunery.core.compute.types import Observation, Workload
from tunery.core.ids import digest, new_secret
from tunery.core.leases import Lease, Row
from tunery.core.platform import Platform
from tunery.core.settings import Settings
from tunery.core.tables import AttemptRow
from tunery.core.workloads.kinds import WorkloadKind
from tunery.schemas.attempts import TOKEN_VARIABLE, URL_VARIABLE

log = logging.getLogger(__name__)

# An image registry that refuses for this long is not just busy.
IMAGE_PULL_SECONDS = 180
PREEMPTED = Ending("interrupted", "the cluster took its machine back")
# A workload that fails this soon after the server's storage did is taken to have failed because of that.
AFTER_FAULT_SECONDS = 60
WAITING_FOR_ROOM = "room on the server's disk"
WAITING_FOR_DATABASE = "the server's database"


def supervise(
    platform: Platform, kind: WorkloadKind[Row], lease: Lease[Row], attempt: AttemptRow, stop: Ending | None
) -> bool:
    """Take one look at an attempt, and return whether it has ended. The owner's reconciler calls this at each step.

    The first look launches the workload. Pass `stop` to end the attempt whatever the workload is doing.
    """
    ending = stop or _observe(platform, kind, lease, attempt)
    if ending:
        # The workload is stopped before its attempt is closed and its slot is freed, so that the limits on how much
        # runs at once hold for processes and not just for rows.
        was_full = platform.disk.look().is_full  # before the workload's folder is removed
        platform.compute.stop(attempt.id)
        if not stop:
            ending = _allow_for_faults(platform, lease, attempt, ending, was_full)
            ending = _compare_with_last_crash(platform, attempt, ending)
        kind.on_end(platform, lease, attempt, ending)
    return bool(ending)


def detect_ending(
    attempt: AttemptRow, observed: Observation, settings: Settings, now: float, up_since: float
) -> Ending | None:
    """Return how the attempt has ended, or None if it goes on.

    `up_since` is when the server and its database were last back up. Silence before then is not the workload's fault.
    """
    if crash := (attempt.result or {}).get("crash"):
        if attempt.evicted_at or observed.state in ("stopping", "preempted"):  # which may be what it crashed on
            return PREEMPTED
        return Ending("crashed", f"it hit an unexpected error: {crash['message']}")
    if attempt.result is not None:
        return PREEMPTED if attempt.result.get("preempted") else Ending("finished")
    # An exit during an eviction is not a crash, unless its `code` gives a cause of the workload's own.
    if observed.state == "exited" and (observed.code or not attempt.evicted_at):
        return Ending("crashed", observed.detail, observed.code)
    if observed.state == "absent" and attempt.launched_at:
        cause = "the server was restarted" if settings.compute == "local" else "its pod was removed"
        return Ending("interrupted", cause)
    changed_host = attempt.host and observed.host and observed.host != attempt.host
    if observed.state in ("preempted", "exited") or changed_host:
        return PREEMPTED
    silence = now - max(attempt.heartbeat_at or attempt.started_at, up_since)
    if observed.state == "pending":
        if not attempt.heartbeat_at:
            return _pending_timeout(attempt, observed, settings, now)
        # A pod's status lags behind its first heartbeats, so only a silent pod is taken to be waiting again.
        return PREEMPTED if observed.code == "queued" or silence > 2 * LONGEST_COUNTED_GAP else None
    if silence > settings.heartbeat_timeout_seconds:
        cause = f"it sent no heartbeat for {settings.heartbeat_timeout_seconds:g} seconds"
        return Ending("interrupted" if observed.state == "stopping" else "crashed", cause)
    if now - max(attempt.progress_at or attempt.started_at, up_since) > settings.stall_timeout_seconds:
        return Ending("crashed", f"it made no progress for {settings.stall_timeout_seconds:g} seconds")
    return None


def _allow_for_faults(
    platform: Platform, lease: Lease[Row], attempt: AttemptRow, ending: Ending, was_full: bool
) -> Ending:
    """Turn a failure that the server's storage may have caused into an interruption, which is retried and not billed.

    A workload that fails for a reason of its own will do so again in its next attempt.
    """
    if ending.reason != "crashed" and not (attempt.result or {}).get("error"):
        return ending
    is_local = platform.settings.compute == "local"
    since = max(attempt.created_at, attempt.launched_at or 0, time.time() - AFTER_FAULT_SECONDS)
    if is_local and was_full and not platform.disk.look().is_low:
        # Its own files filled the disk, and would in every attempt. So its retries are counted.
        ending = Ending("crashed", "the server's disk has too little room for its files, which the operator can mend")
    elif is_local and platform.disk.full_at > since:
        ending = Ending("interrupted", "the server's disk was full")
    elif platform.db.failed_at > since:
        ending = Ending("interrupted", "the server could not write to its database")
    else:
        return ending
    attempt.result = None
    _update(lease, attempt, result=None)
    return ending


def _compare_with_last_crash(platform: Platform, attempt: AttemptRow, ending: Ending) -> Ending:
    """Log the exception that a workload has reported, and mark the ending if the last crash was at the same place."""
    crash = (attempt.result or {}).get("crash")
    if not crash or ending.reason != "crashed":
        return ending
    log.warning("%s crashed:\n%s", attempt.id, crash["traceback"])
    with platform.db.read() as session:
        return replace(ending, repeated=crash["place"] == last_crash_place(session, attempt.owner_id))


def _reason_to_wait(platform: Platform, attempt: AttemptRow) -> str | None:
    """Return what a workload must wait for before it is launched, if it would have no room or could not be billed.

    An engine writes little, so models are served until the disk is full.
    """
    if platform.settings.compute == "local":
        room = platform.disk.look()
        if room.is_full or (room.is_low and attempt.kind != "engine"):
            return WAITING_FOR_ROOM
    return WAITING_FOR_DATABASE if platform.db.write_fault else None


def _pending_timeout(attempt: AttemptRow, observed: Observation, settings: Settings, now: float) -> Ending | None:
    """Return an ending if the workload has waited too long to start.

    Each reason for waiting has its own clock and limit, so hours in a queue do not count against the container's start.
    """
    since = attempt.waiting_since if observed.detail == attempt.waiting_for else None
    if not attempt.launched_at:
        since = attempt.created_at
    limit = settings.queue_timeout_seconds if observed.code == "queued" else settings.pending_timeout_seconds
    if observed.code == "image_pull":
        limit = min(IMAGE_PULL_SECONDS, limit)
    if since and now - since > limit:
        return Ending("crashed", f"it waited {limit:g} seconds for {observed.detail}", observed.code)
    return None


def _observe(platform: Platform, kind: WorkloadKind[Row], lease: Lease[Row], attempt: AttemptRow) -> Ending | None:
    """Return how the attempt has ended. If it has not, launch its workload or record how the workload stands."""
    observed = platform.compute.observe(attempt.id)
    now = time.time()
    absent = observed.state == "absent"
    if absent and not attempt.launched_at and (reason := _reason_to_wait(platform, attempt)):
        _update(lease, attempt, **_changes(attempt, Observation("pending", reason), now))
        return None
    if not absent and observed.state != "running":  # the workload may have sent its result since the row was read
        with platform.db.read() as session:
            attempt.result = session.get_one(AttemptRow, attempt.id).result
    if absent and not attempt.launched_at and platform.settings.compute != "local":  # the cluster may be refusing it
        observed = Observation("pending", "the cluster to accept it", "unschedulable")
    up_since = max(platform.started_at, platform.db.failed_at)
    has_waited = attempt.waiting_for in (WAITING_FOR_ROOM, WAITING_FOR_DATABASE)  # which no timeout applies to
    if not has_waited and (ending := detect_ending(attempt, observed, platform.settings, now, up_since)):
        return ending
    if attempt.launched_at:
        _update(lease, attempt, **_changes(attempt, observed, now))
        return None

    with platform.db.read() as session:
        hardware = kind.hardware(session, lease.row)
    token = new_secret()
    if absent:  # otherwise a step that was cut short has started the workload, and its token must stay valid
        _update(lease, attempt, token_hash=digest(token))
    environment = {URL_VARIABLE: f"{platform.internal_url}/internal/attempts/{attempt.id}/", TOKEN_VARIABLE: token}
    arguments = ("-m", *kind.command.split())
    workload = Workload(attempt.id, arguments, environment, hardware, attempt.tenant_id, gpus=attempt.pool_gpus)
    host = platform.compute.start(workload)
    no_longer_waiting = {"waiting_for": None} if has_waited else {}
    _update(lease, attempt, launched_at=time.time(), pending_at=time.time(), host=host, **no_longer_waiting)
    return None


def _changes(attempt: AttemptRow, observed: Observation, now: float) -> dict[str, Any]:
    """Return the columns of an attempt that the observation changes."""
    pending = observed.state == "pending" and not attempt.heartbeat_at
    waiting_for = observed.detail if pending and observed.detail else None  # a wait with no reason is too short to show
    columns: dict[str, Any] = {"waiting_for": waiting_for, "host": attempt.host or observed.host}
    if waiting_for != attempt.waiting_for:
        columns.update(pending_at=now, waiting_since=now)
    # A wait with a reason ends in the branch above, so its `pending_at` is written only every 10 seconds. The end of a
    # wait with no reason changes no column, so its `pending_at` is written at every look.
    elif pending and now - (attempt.pending_at or 0) > (10 if waiting_for else 0):
        columns.update(pending_at=now)
    if observed.state == "stopping":
        columns.update(evicted_at=attempt.evicted_at or now, draining_at=attempt.draining_at or now)
    return {name: value for name, value in columns.items() if value != getattr(attempt, name)}


def _update(lease: Lease[Any], attempt: AttemptRow, **columns: object) -> None:
    if columns:
        with lease.write() as (session, _):
            session.get_one(AttemptRow, attempt.id).sqlmodel_update(columns)
