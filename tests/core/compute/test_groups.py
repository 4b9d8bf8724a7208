"""How the pods of one replica decide its state. `tests/cluster/test_groups.py` does the same with real pods."""

from datetime import UTC, datetime

import pytest

from tunery.core.compute.kubernetes import groups
from tunery.core.compute.kubernetes.manifests import INDEX, NODES, QUEUE
from tunery.core.compute.types import Observation
from tunery.schemas.attempts import PEER_LOST_STATUS

NOW = 1_800_000_000
LIMIT = 300
NO_GPU = Observation("pending", "a machine with a free GPU", "unschedulable")
QUEUED = Observation("pending", "its turn in the cluster's queue", "queued")
STARTING = Observation("pending", "its container to start", "starting")
PREEMPTED = Observation("preempted")


def ago(seconds):
    return datetime.fromtimestamp(NOW - seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def pod(node, state, age=10, deleted=False, **conditions):
    metadata = {"creationTimestamp": ago(age), "labels": {NODES: "2"}, "annotations": {INDEX: str(node)}}
    metadata |= {"ownerReferences": [{"kind": "Job"}], **({"deletionTimestamp": ago(0)} if deleted else {})}
    listed = [
        {"type": name, "status": str(holds), "lastTransitionTime": ago(age), "message": "Insufficient nvidia.com/gpu"}
        for name, holds in ({"PodScheduled": True} | conditions).items()
    ]
    return {
        "metadata": metadata,
        "spec": {"containers": [{"resources": {"limits": {"memory": "1Gi"}}}]},
        "status": {"podIP": f"ip-{node}", "conditions": listed, "containerStatuses": [{"state": state}]},
    }


def running(node, **more):
    return pod(node, {"running": {}}, **more)


def unplaced(node):
    return pod(node, {}, PodScheduled=False)


def ended(node, status=1, seconds_ago=1, reason="Error", **more):
    end = {"exitCode": status, "reason": reason, "finishedAt": ago(seconds_ago), "message": f"error of {node}"}
    return pod(node, {"terminated": end}, **more)


def followed(node, seconds_ago=5):
    return ended(node, PEER_LOST_STATUS, seconds_ago)


def job(failed="", suspend=False, queue=False, annotations=None):
    metadata = {"labels": {QUEUE: "research"} if queue else {}, "annotations": annotations or {}}
    return {"metadata": metadata, "spec": {"completions": 2, "suspend": suspend}, "status": {"failedIndexes": failed}}


def exit_of(node):
    return Observation("exited", f"it exited: error of {node}")


GIVEN_BACK = {groups.WAITING_FOR: NO_GPU.detail}
CASES = {
    "all run": (job(), [running(1), running(0)], Observation("running", host="ip-0")),
    "one has no node": (job(), [running(0), unplaced(1)], NO_GPU),
    "one starts and one has no node": (job(), [pod(0, {}), unplaced(1)], NO_GPU),
    "one is not made": (job(), [running(0)], Observation("pending", "the cluster to make its pod", "unschedulable")),
    "one starts": (job(), [running(0), pod(1, {})], STARTING),
    "in a queue": (job(suspend=True, queue=True), [], QUEUED),
    "requeued while partly placed": (job(suspend=True, queue=True), [running(0, deleted=True)], QUEUED),
    "given back": (job(suspend=True, annotations=GIVEN_BACK), [running(0, deleted=True)], NO_GPU),
    "trying again": (job(annotations=GIVEN_BACK), [pod(0, {})], NO_GPU),
    "placed at last": (
        job(annotations=GIVEN_BACK),
        [pod(0, {}), running(0, age=99, deleted=True), running(1)],
        STARTING,
    ),
    "one is being evicted": (job("1"), [running(0), running(1, deleted=True)], Observation("stopping", host="ip-0")),
    "one was deleted": (job("1"), [running(0)], PREEMPTED),
    "one was deleted and the other crashed on that": (job("0-1"), [ended(0)], PREEMPTED),
    "a node was lost": (job("0"), [followed(0), running(1, ContainersReady=True, Ready=False)], PREEMPTED),
    "one crashed": (job(), [running(0), ended(1)], exit_of(1)),
    "one crashed and was followed sooner": (job("0,1"), [followed(0), ended(1)], exit_of(1)),
    "one was killed": (job("0,1"), [followed(0), ended(1, 137)], Observation("exited", "it was killed")),
    "both crashed": (job("0,1"), [ended(0), ended(1, seconds_ago=3)], exit_of(1)),
    "one ran out of memory": (
        job("0,1"),
        [ended(0, seconds_ago=3), ended(1, 137, reason="OOMKilled")],
        Observation("exited", "it ran out of memory, with a limit of 1Gi", "out_of_memory"),
    ),
    "the cause has not shown yet": (job("0"), [followed(0), running(1)], Observation("running")),
    "no cause shows": (job("0"), [followed(0, groups.CAUSE_SECONDS), running(1)], exit_of(0)),
    "each lost the other": (job("0-1"), [followed(0), followed(1, seconds_ago=9)], exit_of(0)),
}


@pytest.mark.parametrize("case", CASES)
def test_any_pod_decides_for_its_group(case):
    owner, pods, expected = CASES[case]
    assert groups.of_group(owner, pods, NOW) == expected


def patch_for(owner, pods, now=NOW):
    return groups.due_patch(owner, pods, groups.of_group(owner, pods, now), now, LIMIT)


def test_a_partly_placed_group_gives_its_nodes_back_and_tries_again_after_a_pause():
    patch = patch_for(job(), [running(0, age=LIMIT), unplaced(1)])
    assert patch["spec"] == {"suspend": True}
    suspended = job(suspend=True, annotations=patch["metadata"]["annotations"])
    assert groups.of_group(suspended, [], NOW) == NO_GPU
    assert patch_for(suspended, [], NOW + LIMIT / 2 - 1) is None
    assert patch_for(suspended, [], NOW + LIMIT) == groups.RESUME


@pytest.mark.parametrize(
    ("owner", "pods"),
    [
        (job(), [running(0, age=LIMIT - 1), unplaced(1)]),
        (job(), [unplaced(0), unplaced(1)]),
        (job(), [running(0, age=LIMIT), pod(1, {}, age=LIMIT)]),
        (job(queue=True), [running(0, age=LIMIT), unplaced(1)]),
        (job(suspend=True), []),
    ],
    ids=["it has time left", "it holds nothing", "an image is being pulled", "Kueue has it", "another suspended it"],
)
def test_a_group_is_otherwise_left_alone(owner, pods):
    assert patch_for(owner, pods) is None
