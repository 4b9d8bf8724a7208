"""Decides the state of a group, which is a training pool's replica whose Indexed Job has several pods.

A group has a host only once all its pods run, and its pods do nothing until the control plane knows that host. So a
Job that is only partly placed can be suspended and resumed with no harm to its attempt. Kueue does that for its own
Jobs, and `due_patch` for the others.
"""

import random
from collections.abc import Sequence
from datetime import datetime

from tunery.core.compute.kubernetes import statuses
from tunery.core.compute.kubernetes.manifests import INDEX, NODES, QUEUE
from tunery.core.compute.kubernetes.statuses import NO_POD_YET, PREEMPTED, Object
from tunery.core.compute.types import Observation
from tunery.schemas.attempts import PEER_LOST_STATUS

# The annotations of a Job that has given its nodes back: what it lacked, and when it is to try again.
WAITING_FOR = "tunery/waiting-for"
RESUME_AT = "tunery/resume-at"
RESUME = {"metadata": {"annotations": {RESUME_AT: None}}, "spec": {"suspend": False}}
# How long the cluster is given to show what became of a pod that another has lost. It notices a lost node in 50 s.
CAUSE_SECONDS = 60
# The reasons for which pods wait. Of those that a group's pods have, the first is the group's.
_WAITS = ("image_pull", "queued", "unschedulable", "starting")


def of_whole(pods: Sequence[Object]) -> Observation | None:
    """Return the state of a group if every one of its pods runs, and otherwise None."""
    by_node = _by_node(pods)
    seen = [statuses.of_pod(by_node[node]) for node in sorted(by_node)]
    running = [each for each in seen if each and each.state in ("running", "stopping")]
    if not pods or len(running) < int(pods[0]["metadata"]["labels"][NODES]):
        return None
    is_stopping = any(each.state == "stopping" for each in running)
    return Observation("stopping" if is_stopping else "running", host=running[0].host)


def of_group(job: Object, pods: Sequence[Object], now: float) -> Observation:
    """Return the state of a group. What happens to any one of its pods decides for all of them."""
    if "deletionTimestamp" in job["metadata"]:
        return PREEMPTED
    return of_whole(pods) or _ending(job, _by_node(pods), now) or _wait(job, pods)


def due_patch(job: Object, pods: Sequence[Object], observed: Observation, now: float, limit: float) -> Object | None:
    """Return the patch that suspends a group which has been partly placed for `limit` seconds, or that resumes it.

    The pause has a random length, so that two groups which each held what the other lacked do not return together.
    """
    if observed.state != "pending" or is_kueues(job):
        return None
    if job["spec"].get("suspend"):
        resume_at = job["metadata"].get("annotations", {}).get(RESUME_AT)
        return RESUME if resume_at and now >= float(resume_at) else None
    placed_at = _placed_at(pods)
    if not 0 < len(placed_at) < job["spec"]["completions"] or now - min(placed_at) < limit:
        return None
    annotations = {WAITING_FOR: observed.detail, RESUME_AT: f"{now + limit * random.uniform(0.5, 1):.1f}"}
    return {"metadata": {"annotations": annotations}, "spec": {"suspend": True}}


def is_kueues(job: Object) -> bool:
    return QUEUE in job["metadata"]["labels"]


def ended_nodes(job: Object) -> set[int]:
    """Return the indexes of the pods that have ended or were deleted. A suspension's deletions do not count."""
    status = job.get("status", {})
    spans = f"{status.get('failedIndexes', '')},{status.get('completedIndexes', '')}".split(",")  # as in "0,2-4"
    bounds = [[int(bound) for bound in span.split("-")] for span in spans if span]
    return {node for span in bounds for node in range(span[0], span[-1] + 1)}


def _ending(job: Object, pods: dict[int, Object], now: float) -> Observation | None:
    """Return how a group has ended, going by the pod that caused it, or None if it has not ended."""
    seen = {node: statuses.of_pod(pod) for node, pod in pods.items()}
    exits = {node: each for node, each in seen.items() if each and each.state == "exited"}
    if out_of_resources := [each for each in exits.values() if each.code]:
        return out_of_resources[0]
    if PREEMPTED in seen.values() or ended_nodes(job) - exits.keys():
        return PREEMPTED
    if not exits:
        return None
    ends = {node: pods[node]["status"]["containerStatuses"][0]["state"]["terminated"] for node in exits}
    if causes := [node for node, end in ends.items() if end["exitCode"] != PEER_LOST_STATUS]:
        return exits[min(causes, key=lambda node: (_finished_at(ends[node]), node))]
    others_seem_alive = any(each and each.state in ("running", "stopping") for each in seen.values())
    if others_seem_alive and now - min(map(_finished_at, ends.values())) < CAUSE_SECONDS:
        return Observation("running")
    return exits[min(exits)]  # the leader's message names the rank that it lost


def _wait(job: Object, pods: Sequence[Object]) -> Observation:
    """Return what a group is waiting for.

    Once it has given its nodes back, the reason stays the same until it is placed. A changing reason would restart
    the clock that limits its wait.
    """
    lacked = job["metadata"].get("annotations", {}).get(WAITING_FOR)
    is_suspended = job["spec"].get("suspend")
    if lacked and (is_suspended or len(_placed_at(pods)) < job["spec"]["completions"]):
        return Observation("pending", lacked, "unschedulable")
    if is_suspended and is_kueues(job):
        return Observation("pending", statuses.IN_QUEUE, "queued")
    waits = [each for each in map(statuses.of_pod, pods) if each and each.state == "pending"]
    if len(_kept(pods)) < job["spec"]["completions"]:
        waits.append(NO_POD_YET)
    return min(waits, key=lambda wait: (_WAITS.index(wait.code or ""), wait.detail), default=NO_POD_YET)


def _by_node(pods: Sequence[Object]) -> dict[int, Object]:
    """Return the newest pod of each index. An older one is left over from before a suspension."""
    return {int(pod["metadata"]["annotations"][INDEX]): pod for pod in sorted(pods, key=statuses.order_of_creation)}


def _kept(pods: Sequence[Object]) -> list[Object]:
    return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]


def _placed_at(pods: Sequence[Object]) -> list[float]:
    """Return the time at which each pod that holds a node was given it."""
    scheduled = (statuses.condition(pod, "PodScheduled") for pod in _kept(pods))
    return [datetime.fromisoformat(each["lastTransitionTime"]).timestamp() for each in scheduled if each]


def _finished_at(end: Object) -> float:
    """Return when a container ended. The kubelet gives no time for one that it has lost track of."""
    return datetime.fromisoformat(end["finishedAt"]).timestamp() if end.get("finishedAt") else 0.0
