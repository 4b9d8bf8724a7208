"""The sandbox pods' reconciler: keeps one pod running for a tenant for as long as the tenant needs it."""

import time

from tunery.core import attempts
from tunery.core.attempts import Ending
from tunery.core.ids import new_secret
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.core.workloads.supervision import supervise
from tunery.grading.pods.tables import SandboxPodRow
from tunery.grading.pods.workload import SANDBOX_POD

STARTING_SECONDS = 0.2
WATCH_SECONDS = 2.0


def step(platform: Platform, lease: Lease[SandboxPodRow]) -> float | None:
    """Supervise the tenant's pod, or start one if it is needed."""
    with platform.db.read() as session:
        attempt = attempts.current(session, lease.row.id)
    if not attempt:
        return 0 if _begin_if_needed(lease) else None
    stop = Ending("stopped") if attempt.draining_at or _withdraw_if_unneeded(lease, attempt) else None
    if supervise(platform, SANDBOX_POD, lease, attempt, stop):
        return 0
    return WATCH_SECONDS if attempt.serving else STARTING_SECONDS


def _begin_if_needed(lease: Lease[SandboxPodRow]) -> bool:
    with lease.write() as (session, row):
        if row.needed_until < time.time():
            return False
        attempts.begin(session, "sandbox", row.id, row.tenant_id).engine_key = new_secret()
        return True


def _withdraw_if_unneeded(lease: Lease[SandboxPodRow], attempt: AttemptRow) -> bool:
    """Return whether the pod is no longer needed. If so it is marked, so that no request uses it while it stops."""
    if lease.row.needed_until > time.time():
        return False
    with lease.write() as (session, row):
        if row.needed_until > time.time():
            return False
        session.get_one(AttemptRow, attempt.id).draining_at = time.time()
        return True
