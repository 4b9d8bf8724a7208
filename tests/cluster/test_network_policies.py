"""Which pod may call which, read from the NetworkPolicies. The test cluster does not enforce them."""

import json
from itertools import product

import pytest

from tests.support import chart
from tunery.core.compute.kubernetes import manifests
from tunery.core.compute.kubernetes.config import Cluster
from tunery.core.compute.kubernetes.manifests import LEARNER_PORT
from tunery.core.compute.types import Workload
from tunery.schemas.models import HARDWARE_PROFILES
from tunery.schemas.pool_layouts import MAX_NODES, PoolGpus

pytestmark = pytest.mark.services

KINDS = ("admit", "train", "learner", "merge", "evaluate", "engine", "sandbox")
PORTS = (LEARNER_PORT, manifests.RENDEZVOUS_PORT, 45000)
GROUPS = ("learner-a", "learner-b")
INDEXES = (0, 1, MAX_NODES - 1)


@pytest.fixture(scope="module")
def rendered():
    return chart.rendered("placements.gpu.nodes=2")


@pytest.fixture(scope="module")
def config(rendered):
    (settings,) = (each["data"] for each in rendered if "TUNERY_KUBERNETES" in each.get("data", {}))
    return Cluster.model_validate(json.loads(settings["TUNERY_KUBERNETES"]))


@pytest.fixture(scope="module")
def pods(config):
    """The template of each kind of workload's pod, as a server with the chart's settings makes it."""
    return {kind: template_of(config, f"{kind}-1") for kind in KINDS}


@pytest.fixture(scope="module")
def labels(config, pods):
    """The labels of each kind's pod, and of some pods of two groups."""
    labels = {kind: pod["metadata"]["labels"] for kind, pod in pods.items()}
    labels["another release's runner"] = labels["train"] | {manifests.INSTALLATION: "another"}
    for group, index in product(GROUPS, INDEXES):
        labels[group, index] = template_of(config, group, MAX_NODES)["metadata"]["labels"]
        labels[group, index][manifests.INDEX] = str(index)
    return labels


@pytest.fixture(scope="module")
def policies(rendered, config):
    made = [manifests.network_policy(config, group, "an-id") for group in GROUPS]
    return [each["spec"] for each in [*rendered, *made] if each["kind"] == "NetworkPolicy"]


def template_of(config, name, nodes=1):
    workload = Workload(name, [], {}, HARDWARE_PROFILES["gpu"], gpus=PoolGpus(nodes=nodes))
    return manifests.manifest(config, workload, 1)["spec"]["template"]


def selects(selector, labels):
    expressions = selector.get("matchExpressions", [])
    assert all(each["operator"] == "NotIn" for each in expressions)
    is_excluded = any(labels.get(each["key"]) in each["values"] for each in expressions)
    return selector["matchLabels"].items() <= labels.items() and not is_excluded


def allows(policies, direction, own, other, port):
    """Return whether the policies on the pod labelled `own` let it call the `other` pod, or be called by it."""
    rules = [rule for each in policies if selects(each["podSelector"], own) for rule in each.get(direction, [])]
    for rule in rules:
        peers = rule["to" if direction == "egress" else "from"]
        has_peer = any("podSelector" in peer and selects(peer["podSelector"], other) for peer in peers)
        if has_peer and ("ports" not in rule or {"port": port} in rule["ports"]):
            return True
    return False


def test_every_workload_is_closed_in_both_directions_before_any_policy_is_made_for_it(rendered, labels):
    closing = [each["spec"] for each in rendered if each.get("spec", {}).get("policyTypes") == ["Ingress", "Egress"]]
    still_open = [name for name in labels if not any(selects(each["podSelector"], labels[name]) for each in closing)]
    assert still_open == ["another release's runner"]


def test_a_runner_may_call_a_leaders_own_port_and_a_groups_pods_each_other_and_that_is_all(policies, labels):
    calls = list(product(labels, labels, PORTS))
    sent = {call for call in calls if allows(policies, "egress", labels[call[0]], labels[call[1]], call[2])}
    taken = {call for call in calls if allows(policies, "ingress", labels[call[1]], labels[call[0]], call[2])}
    to_leaders = {("train", leader, LEARNER_PORT) for leader in ("learner", *product(GROUPS, [0]))}
    within_groups = {
        ((group, one), (group, other), port) for group, one, other, port in product(GROUPS, INDEXES, INDEXES, PORTS)
    }
    assert sent == taken == to_leaders | within_groups


def test_the_servers_may_call_any_workload_but_a_training_pool(rendered, policies, labels):
    servers = [each["spec"]["template"]["metadata"]["labels"] for each in rendered if each["kind"] == "Deployment"]
    assert len(servers) == 2
    for server, port in product(servers, PORTS):
        called = [name for name in labels if allows(policies, "ingress", labels[name], server, port)]
        assert called == [kind for kind in KINDS if kind != "learner"]


def test_by_default_learners_merges_and_engines_hold_gpus_and_a_runner_has_room_for_a_checkpoint(pods):
    limits = {kind: pod["spec"]["containers"][0]["resources"]["limits"] for kind, pod in pods.items()}
    assert [kind for kind in KINDS if "nvidia.com/gpu" in limits[kind]] == ["learner", "merge", "engine"]
    assert limits["train"]["ephemeral-storage"] == "20Gi"
    assert pods["train"]["spec"]["priorityClassName"] == pods["learner"]["spec"]["priorityClassName"]
