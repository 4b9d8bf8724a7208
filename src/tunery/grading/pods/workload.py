"""A sandbox pod's workload, which may read its spec and send heartbeats, and nothing else."""

import logging

from sqlmodel import Session

from tunery.core import attempts
from tunery.core.attempts import Ending
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.core.workloads.kinds import WorkloadKind, forbidden
from tunery.grading.pods.tables import SandboxPodRow
from tunery.schemas.sandbox_pods import SandboxPodSpec

log = logging.getLogger(__name__)


def _spec(platform: Platform, _: Session, __: SandboxPodRow, attempt: AttemptRow) -> SandboxPodSpec:
    return SandboxPodSpec(
        key=attempt.engine_key or "", allow_unconfined_graders=platform.settings.allow_unconfined_graders
    )


def _on_end(_: Platform, lease: Lease[SandboxPodRow], attempt: AttemptRow, ending: Ending) -> None:
    """Close the attempt. A pod that failed before it was ready is not replaced until another request needs one."""
    with attempts.closing(lease, attempt, ending) as (_session, row, attempt):
        if ending.reason == "crashed" and not attempt.engine_port:
            log.warning("The sandbox pod %s failed: %s", attempt.id, ending.detail)
            row.error = ending.detail
            row.needed_until = 0


SANDBOX_POD = WorkloadKind(
    SandboxPodRow,
    "tunery.runner.sandbox_pod",
    _spec,
    lambda *_: None,
    _on_end,
    is_billable=lambda *_: False,
    check_result=forbidden("Only a job's attempt has a result."),
)
