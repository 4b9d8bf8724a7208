"""What a pod's or its owner's status means, in words for a tenant. They name no node, image or other workload."""

import logging
from collections.abc import Sequence
from typing import Any

from tunery.core.compute.types import Observation

log = logging.getLogger(__name__)

Object = dict[str, Any]

PREEMPTED = Observation("preempted")
_PULLS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "ImageInspectError")
# By the words in the scheduler's message.
_SHORTAGES = {
    "gpu": "a machine with a free GPU",
    "Insufficient memory": "a machine with enough free memory",
    "Insufficient cpu": "a machine with enough free cores",
    "olume": "the model cache's volume",
}


def of_pods(pods: Sequence[Object]) -> Observation | None:
    """The oldest is the workload; a later one is a Deployment's replacement. None leaves it to the owner's status."""
    if not pods:
        return None
    pod = min(
        pods, key=lambda each: (each["metadata"]["creationTimestamp"], "deletionTimestamp" not in each["metadata"])
    )
    status, host = pod["status"], pod["status"].get("podIP")
    container = (status.get("containerStatuses") or [{}])[0]
    state = container.get("state", {})
    ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
    if ended and ended.get("reason") == "OOMKilled":
        limit = pod["spec"]["containers"][0]["resources"]["limits"]["memory"]
        return Observation("exited", f"it ran out of memory, with a limit of {limit}", "out_of_memory")
    if status.get("reason") == "Evicted" and "local" in status.get("message", "").lower():
        return Observation("exited", "it ran out of disk space", "out_of_disk")
    if "deletionTimestamp" in pod["metadata"] or _condition(pod, "DisruptionTarget"):
        return Observation("stopping", host=host) if "running" in state else None if _is_job(pod) else PREEMPTED
    if ended:
        if not _is_job(pod):  # its log is about to go with it
            log.warning("The last output of %s:\n%s", pod["metadata"]["name"], ended.get("message", ""))
        output = ended.get("message", "").strip()
        last_line = output.rpartition("\n")[2][:500]
        detail = f"it exited: {last_line}" if last_line else f"it exited with status {ended['exitCode']}"
        return Observation("exited", detail, output=output)
    node_lost = _condition(pod, "ContainersReady") and _condition(pod, "Ready", "False")
    if node_lost or status.get("phase") == "Failed":  # or the node refused it, or shut down
        return PREEMPTED
    return (
        Observation("running", host=host)
        if "running" in state
        else _pending(pod, state.get("waiting", {}).get("reason"))
    )


def of_owner(owner: Object, had_pods: bool) -> Observation:
    """A Job or a Deployment that has no pod to speak for it."""
    reasons = {(each := _condition(owner, name)) and each.get("reason") for name in ("FailureTarget", "Failed")}
    if "DeadlineExceeded" in reasons:
        return Observation("exited", "it ran past its deadline", "timeout")
    if owner["spec"].get("suspend"):
        return Observation("pending", "its turn in the cluster's queue", "queued")
    if had_pods or any(reasons) or "deletionTimestamp" in owner["metadata"]:
        return PREEMPTED
    return Observation("pending", "the cluster to make its pod", "unschedulable")


def _pending(pod: Object, reason: str | None) -> Observation:
    if reason in _PULLS:
        return Observation("pending", "its container image, which cannot be pulled", "image_pull")
    if pod["spec"].get("schedulingGates"):
        return Observation("pending", "its turn in the cluster's queue", "queued")
    if refused := _condition(pod, "PodScheduled", "False"):
        wanted = next(
            (text for words, text in _SHORTAGES.items() if words in refused.get("message", "")), "a suitable machine"
        )
        return Observation("pending", wanted, "unschedulable")
    return Observation("pending", "its container to start", "starting")


def _condition(of: Object, name: str, status: str = "True") -> Object | None:
    conditions = of.get("status", {}).get("conditions") or []
    return next((each for each in conditions if (each["type"], each["status"]) == (name, status)), None)


def _is_job(pod: Object) -> bool:
    return any(owner["kind"] == "Job" for owner in pod["metadata"].get("ownerReferences", []))
