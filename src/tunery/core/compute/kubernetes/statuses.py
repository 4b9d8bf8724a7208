"""Turns the status of a pod, or of its owner (a Job or a Deployment), into an `Observation`.

Tenants read the details, so these name no node, image or other workload. A pending workload's detail says what it is
waiting for.
"""

import logging
from collections.abc import Sequence
from typing import Any

from tunery.core.compute.types import Observation

log = logging.getLogger(__name__)

Object = dict[str, Any]

PREEMPTED = Observation("preempted")
NO_POD_YET = Observation("pending", "the cluster to make its pod", "unschedulable")
_KILLED_STATUS = 137  # of a container that got SIGKILL
_IMAGE_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "ImageInspectError")
# What a pod is waiting for, by a fragment of the scheduler's message. "olume" matches "volume" and "Volume".
_SHORTAGES = {
    "gpu": "a machine with a free GPU",
    "Insufficient memory": "a machine with enough free memory",
    "Insufficient cpu": "a machine with enough free cores",
    "olume": "the model cache's volume",
}
IN_QUEUE = "its turn in the cluster's queue"
# The waits that stopping another workload may end.
WAITS_FOR_ROOM = (IN_QUEUE, *(text for text in _SHORTAGES.values() if text.startswith("a machine")))


def of_pods(pods: Sequence[Object]) -> Observation | None:
    """Return the state of a workload from its pods, or None if only their owner's status can tell.

    The oldest pod is the workload. A newer pod is a replacement that a Deployment made.
    """
    if not pods:
        return None
    return of_pod(min(pods, key=order_of_creation))


def of_pod(pod: Object) -> Observation | None:
    """Return the state of one pod, or None if it is a Job's, is being deleted and no longer runs."""
    status = pod["status"]
    host = status.get("podIP")
    container = (status.get("containerStatuses") or [{}])[0]
    state = container.get("state", {})
    ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
    if ended and ended.get("reason") == "OOMKilled":
        limit = pod["spec"]["containers"][0]["resources"]["limits"]["memory"]
        return Observation("exited", f"it ran out of memory, with a limit of {limit}", "out_of_memory")
    if status.get("reason") == "Evicted" and "local" in status.get("message", "").lower():
        return Observation("exited", "it ran out of disk space", "out_of_disk")
    if "deletionTimestamp" in pod["metadata"] or condition(pod, "DisruptionTarget"):
        if "running" in state:
            return Observation("stopping", host=host)
        return None if _is_job(pod) else PREEMPTED
    if ended:
        if not _is_job(pod):  # the pod is about to be deleted, and its log with it
            log.warning("The last output of %s:\n%s", pod["metadata"]["name"], ended.get("message", ""))
        output = ended.get("message", "").strip()
        last_line = output.rpartition("\n")[2][:500]
        detail = f"it exited: {last_line}" if last_line else f"it exited with status {ended['exitCode']}"
        if ended["exitCode"] == _KILLED_STATUS:  # its last line has nothing to do with its end
            detail = "it was killed"
        return Observation("exited", detail, output=output)
    node_lost = condition(pod, "ContainersReady") and condition(pod, "Ready", "False")
    if node_lost or status.get("phase") == "Failed":  # Failed here means that the node refused the pod or shut down
        return PREEMPTED
    if "running" in state:
        return Observation("running", host=host)
    return _pending(pod, state.get("waiting", {}).get("reason"))


def of_owner(owner: Object, had_pods: bool) -> Observation:
    """Return the state of a workload from its Job or Deployment, for when its pods do not tell."""
    failures = [condition(owner, name) for name in ("FailureTarget", "Failed")]
    reasons = {failure.get("reason") for failure in failures if failure}
    if "DeadlineExceeded" in reasons:
        return Observation("exited", "it ran past its deadline", "timeout")
    if owner["spec"].get("suspend"):
        return Observation("pending", IN_QUEUE, "queued")
    if had_pods or any(reasons) or "deletionTimestamp" in owner["metadata"]:
        return PREEMPTED
    return NO_POD_YET


def order_of_creation(pod: Object) -> tuple[str, bool]:
    """Return a key that sorts pods from old to new. Within one second, a pod that is being deleted is the older."""
    return pod["metadata"]["creationTimestamp"], "deletionTimestamp" not in pod["metadata"]


def condition(resource: Object, name: str, status: str = "True") -> Object | None:
    conditions = resource.get("status", {}).get("conditions") or []
    return next((entry for entry in conditions if (entry["type"], entry["status"]) == (name, status)), None)


def _pending(pod: Object, reason: str | None) -> Observation:
    if reason in _IMAGE_PULL_ERRORS:
        return Observation("pending", "its container image, which cannot be pulled", "image_pull")
    if pod["spec"].get("schedulingGates"):
        return Observation("pending", IN_QUEUE, "queued")
    if refused := condition(pod, "PodScheduled", "False"):
        shortage = next(
            (text for words, text in _SHORTAGES.items() if words in refused.get("message", "")), "a suitable machine"
        )
        return Observation("pending", shortage, "unschedulable")
    return Observation("pending", "its container to start", "starting")


def _is_job(pod: Object) -> bool:
    return any(owner["kind"] == "Job" for owner in pod["metadata"].get("ownerReferences", []))
