"""Replicas with two pods on a real cluster, run with no more rights than the chart gives the API's servers."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from tests.support import chart, cluster
from tests.support.cluster import kubectl, objects
from tests.support.compute_contract import reaches, workload
from tests.support.server import eventually
from tunery.core.compute.kubernetes import manifests
from tunery.core.compute.kubernetes.compute import KubernetesCompute
from tunery.core.compute.kubernetes.config import Cluster
from tunery.core.settings import Settings
from tunery.operations.doctor import run_quick_checks
from tunery.schemas.attempts import PEER_LOST_STATUS
from tunery.schemas.pool_layouts import PoolGpus

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

SMALL = {"cpu": "10m", "memory": "256Mi"}
KUEUE = {"training": {"labels": {manifests.QUEUE: "research"}}}
# Each pod prints its index, and runs whatever the test then writes for that index in the model cache.
OBEY = """
import os, pathlib, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN if os.environ["LINGER"] else lambda *_: exit(0))
print(node := os.environ["TUNERY_NODE"], flush=True)
order = pathlib.Path("/models", os.environ["NAME"] + node)
while not order.exists():
    time.sleep(0.05)
exec(order.read_text())
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster")


@pytest.fixture(scope="module")
def settings(folder):
    with cluster.joined(folder):
        for each in chart.rendered("placements.cpu.nodes=2"):
            if each["kind"].startswith(("ServiceAccount", "Role", "ValidatingAdmissionPolicy")):
                kubectl("apply", "--filename=-", given=each)
        config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
        config["users"][0]["user"]["token"] = kubectl("create", "token", "tunery-api", "--duration=2h").strip()
        (folder / "api.json").write_text(json.dumps(config))
        volumes, mounts = cluster.python_volumes()
        yield {
            "namespace": cluster.NAMESPACE,
            "installation": "tunery",
            "image": cluster.IMAGE,
            "imagePullPolicy": "Never",
            "python": sys.executable,
            "modelCacheClaim": "models",
            "graceSeconds": 600,
            "volumes": volumes,
            "volumeMounts": mounts,
            "placements": {"cpu": SMALL | {"nodes": 2}, "utility": SMALL, "scarce": SMALL | {"gpus": 1, "nodes": 2}},
        }


@contextmanager
def as_the_api(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(folder / "api.json"))
        yield


@pytest.fixture
def start(settings, folder):
    """Start a group, and return the backend and the group's name."""
    started = []

    def start(placement="cpu", linger=False, **changes):
        compute = KubernetesCompute(Cluster(**settings | changes), 600)
        group = workload(OBEY, "learner")
        hardware = group.hardware.model_copy(update={"placement": placement})
        environment = {"NAME": group.name, "LINGER": "yes" if linger else ""}
        group = replace(group, hardware=hardware, environment=environment, gpus=PoolGpus(nodes=2))
        with as_the_api(folder):
            compute.start(group)
            compute.start(group)
        started.append((compute, group.name))
        return compute, group.name

    yield start
    for compute, name in started:
        compute.stop(name)
        kubectl("delete", "pods", f"--selector={manifests.WORKLOAD}={name}", "--grace-period=1")


def pods_of(name):
    pods = objects("pods", f"{manifests.WORKLOAD}={name}")
    return sorted(pods, key=lambda pod: pod["metadata"]["labels"][manifests.INDEX])


def order(folder, name, node, code):
    (folder / "order").write_text(code)
    (folder / "order").rename(folder / "models" / f"{name}{node}")


def set_suspended(name, suspend):
    kubectl("patch", "job", name, "--patch", json.dumps({"spec": {"suspend": suspend}}))


def wait_until_obeying(name):
    eventually(lambda: sorted(chart.logs(f"{manifests.WORKLOAD}={name}").split()) == ["0", "1"], 120)


def test_a_group_runs_with_its_first_pods_address_and_its_policy_goes_with_it(start):
    compute, name = start()
    assert reaches(compute, name, "running").host == pods_of(name)[0]["status"]["podIP"]
    wait_until_obeying(name)
    assert len(objects("networkpolicies", f"{manifests.WORKLOAD}={name}")) == 1
    compute.stop(name)
    eventually(lambda: not objects("networkpolicies,pods", f"{manifests.WORKLOAD}={name}"), 120)
    reaches(compute, name, "absent")


def test_without_network_policies_a_group_gets_none(start):
    compute, name = start(networkPolicies=False)
    reaches(compute, name, "running")
    assert not objects("networkpolicies", f"{manifests.WORKLOAD}={name}")


@pytest.mark.parametrize(
    ("fault", "detail"), [("b'x' * 2**30", "it ran out of memory"), ("exit('a bad rank')", "it exited: a bad rank")]
)
def test_a_group_ends_with_the_cause_and_not_with_the_pod_that_followed(start, folder, monkeypatch, fault, detail):
    monkeypatch.setattr("tunery.core.compute.kubernetes.groups.CAUSE_SECONDS", 900)
    compute, name = start()
    reaches(compute, name, "running")
    order(folder, name, 0, f"exit({PEER_LOST_STATUS})")
    eventually(lambda: objects("jobs", f"{manifests.WORKLOAD}={name}")[0]["status"].get("failedIndexes"), 120)
    assert compute.observe(name).state == "running"
    order(folder, name, 1, fault)
    assert reaches(compute, name, "exited").detail.startswith(detail)


def test_one_evicted_pod_stops_its_group_and_is_not_replaced(start, folder):
    compute, name = start(linger=True)
    wait_until_obeying(name)
    cluster.evict(pods_of(name)[1])
    reaches(compute, name, "stopping")
    order(folder, name, 1, "exit(1)")
    order(folder, name, 0, "exit(1)")
    eventually(lambda: [pod["status"]["phase"] for pod in pods_of(name)] == ["Failed"], 120)
    reaches(compute, name, "preempted")


def test_a_group_in_a_queue_waits_for_its_admission_and_can_be_admitted_again(start):
    """The test does what Kueue would, which is to set the Job's `suspend`."""
    compute, name = start(roles=KUEUE)
    for _ in range(2):
        eventually(lambda: not pods_of(name) and compute.observe(name).code == "queued", 120)
        set_suspended(name, False)
        reaches(compute, name, "running")
        wait_until_obeying(name)
        set_suspended(name, True)


def test_a_group_that_cannot_be_placed_whole_frees_its_gpu_and_starts_once_it_can(start, settings):
    compute, name = start("scarce", gatherSeconds=4)
    eventually(lambda: sorted(pod["status"]["phase"] for pod in pods_of(name)) == ["Pending", "Running"], 120)
    (placed,) = (pod for pod in pods_of(name) if pod["status"]["phase"] == "Running")
    eventually(lambda: kubectl("logs", placed["metadata"]["name"]), 120)
    wait_for_gpu = ("pending", "a machine with a free GPU", None)

    def is_suspended():
        seen = compute.observe(name)
        assert (seen.state, seen.detail, seen.host) == wait_for_gpu
        return objects("jobs", f"{manifests.WORKLOAD}={name}")[0]["spec"]["suspend"]

    eventually(is_suspended, 120)
    eventually(lambda: not pods_of(name), 120)
    eventually(lambda: not is_suspended(), 120)
    cluster.set_gpus(2)
    reaches(KubernetesCompute(Cluster(**settings), 600), name, "running")  # with time enough to place both


def policy_with(change):
    config = Cluster(namespace="a", installation="tunery", image="a", modelCacheClaim="a")
    policy = manifests.network_policy(config, "learner-a", "an-id")
    policy["spec"] |= change
    return policy


GROUP = policy_with({})["spec"]["podSelector"]
ANOTHER = {"matchLabels": GROUP["matchLabels"] | {manifests.WORKLOAD: "learner-b"}}


@pytest.mark.parametrize(
    "change",
    [
        {"podSelector": {}},
        {"podSelector": ANOTHER},
        {"ingress": [{}]},
        {"ingress": [{"from": [{"podSelector": GROUP}, {"podSelector": ANOTHER}]}]},
        {"ingress": [{"from": [{"podSelector": GROUP, "namespaceSelector": {}}]}]},
        {"egress": [{"to": [{"ipBlock": {"cidr": "192.0.2.0/24"}}]}]},
    ],
)
def test_the_servers_may_create_no_other_network_policy(settings, folder, change):
    def refusal(policy):
        command = ["kubectl", "--namespace", cluster.NAMESPACE, "create", "--dry-run=server", "--filename=-"]
        return subprocess.run(command, input=json.dumps(policy), capture_output=True, text=True).stderr

    with as_the_api(folder):
        eventually(lambda: "ValidatingAdmissionPolicy" in refusal(policy_with(change)), 60)
        assert not refusal(policy_with({}))
    assert not refusal(policy_with(change))


@pytest.mark.parametrize(
    ("roles", "passed", "words"), [({}, True, "Install Kueue"), (KUEUE, False, "Kueue does not manage Jobs")]
)
def test_the_doctor_tries_a_groups_rights_and_says_that_it_wants_kueue(settings, folder, roles, passed, words):
    given = Settings(data_dir=folder / "data", internal_url="http://localhost", secret_key="s" * 32)
    given = given.model_copy(update={"compute": "kubernetes", "kubernetes": Cluster(**settings, roles=roles)})
    with as_the_api(folder):
        checks = {check.name: check for check in run_quick_checks(given)}
    assert checks["Compute"].passed, checks["Compute"]
    assert checks["Several nodes"].passed == passed and words in checks["Several nodes"].detail
