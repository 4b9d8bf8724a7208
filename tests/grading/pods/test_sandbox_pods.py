"""On a cluster, the code that a tenant tries runs in that tenant's pod. Here each pod's server runs on a thread."""

import io
import json
import socket
import threading
import zipfile
from contextlib import ExitStack

import pytest

from tests.support import desk, tasks, tried_code
from tests.support.processes import GRADER_WORKER, children_running
from tests.support.server import eventually
from tunery.core import leases, slow_work
from tunery.core.compute.types import Observation
from tunery.graders.sandbox.link import Link
from tunery.graders.sandbox.pod_server import PodServer
from tunery.graders.sandbox.remote import RemoteSandbox
from tunery.grading.pods import reconciler, service
from tunery.grading.pods.tables import SandboxPodRow
from tunery.schemas.attempts import TOKEN_VARIABLE, URL_VARIABLE
from tunery.schemas.sandbox_pods import SandboxPodSpec, SandboxRequest

RUN = "/v1/fine_tuning/alpha/graders/run"
# Runs its answer as Python, after printing its working folder.
SOURCE = "import os, time\ndef grade(sample, item):\n    print(os.getcwd())\n    return eval(sample['output_text'])"


class Cluster:
    """Gives each sandbox pod that the server's own reconciler starts a real pod server."""

    def __init__(self, stage, folder, stack):
        self.stage = stage
        self.folder = folder
        self.stack = stack
        self.servers = {}
        self.fault = None  # how each new pod fails to start

    def step(self):
        for name in self.stage.compute.names() - self.servers.keys():
            if not name.startswith("sandbox-"):
                continue
            if self.fault:
                self.stage.compute.states[name] = self.fault
            else:
                self._serve(name)
        return 0.02

    def pod_of(self, reply):
        """Return the name of the pod in whose folder a run's code printed that it was."""
        (name,) = [name for name in self.servers if name in reply.json()["metadata"]["output"]]
        return name

    def client_of(self, name):
        environment = self.stage.compute.workloads[name].environment
        return self.stage.client(environment[TOKEN_VARIABLE], environment[URL_VARIABLE])

    def _serve(self, name):
        pod = self.client_of(name)
        (self.folder / name).mkdir()
        server = PodServer("127.0.0.1", SandboxPodSpec(**pod.get("spec").json()), self.folder / name, lambda: None)
        server._confined = True  # skips the self-test
        self.servers[name] = self.stack.enter_context(server)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        self.stack.callback(server.shutdown)
        pod.post("heartbeat", json={"progress": 1, "ports": {"engine": server.port, "agent": server.port}})


@pytest.fixture
def cluster(stage, tmp_path, monkeypatch):
    stage.platform.settings.compute = "kubernetes"
    monkeypatch.setattr(service, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(reconciler, "STARTING_SECONDS", 0.01)
    monkeypatch.setattr(reconciler, "WATCH_SECONDS", 0.05)
    stage.compute.close = lambda: None
    with ExitStack() as stack:
        stack.enter_context(stage.client(""))  # starts the server's reconcilers
        cluster = Cluster(stage, tmp_path, stack)
        with leases.repeating("cluster", cluster.step):
            yield cluster


def run(client, answer="1", **grader):
    return client.post(RUN, json={"grader": {"type": "python", "source": SOURCE, **grader}, "model_sample": answer})


def test_each_tenant_has_its_own_pod_for_as_long_as_it_needs_one(cluster, stage):
    first, second = stage.tenant(), stage.tenant()
    check = {"type": "string_check", "input": "a", "reference": "a", "operation": "eq"}
    assert first.post(RUN, json={"grader": check, "model_sample": ""}).is_success and not stage.compute.starts
    replies = [run(first), run(second), run(first, "float('nan')")]
    pod, other_pod, same_pod = map(cluster.pod_of, replies)
    assert pod == same_pod != other_pod and replies[0].json()["reward"] == 1
    assert "grade returned nan" in replies[2].json()["metadata"]["error"]
    assert cluster.client_of(pod).get("inputs/file").status_code == 404

    with socket.create_connection(("127.0.0.1", cluster.servers[pod].port)) as connection, pytest.raises(OSError):
        RemoteSandbox(Link(connection), SandboxRequest(key="wrong", kind="grader", bundle=None), None)

    stage.change(SandboxPodRow, f"sandboxes-{stage.compute.workloads[pod].tenant_id}", needed_until=0)
    eventually(lambda: stage.compute.names() == {other_pod})
    eventually(lambda: cluster.client_of(pod).get("spec").status_code == 401)


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_pod_runs_children_and_passes_on_what_it_refused(cluster, stage):
    answer = "os.system('no-such-tool 2>/dev/null; sleep 20 &') + 1"
    reply = run(stage.tenant(), answer).json()
    assert (reply["reward"], reply["metadata"]["error"]) == (1, None)
    assert "The sandbox refused to run 'no-such-tool'" in reply["metadata"]["output"]


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_pod_that_cannot_start_fails_the_run_and_no_code_runs_elsewhere(cluster, stage):
    client = stage.tenant()
    cluster.fault = Observation("exited", "it exited with status 1")
    error = run(client).json()["error"]
    assert error["code"] == "sandbox_unavailable" and "it exited with status 1" in error["message"]
    assert len(stage.compute.starts) == 1 and not children_running(GRADER_WORKER)


@pytest.mark.services
@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_every_route_that_loads_a_tenants_code_loads_it_in_the_pod(cluster, stage, monkeypatch):
    monkeypatch.setattr("tunery.trainer_jobs.review.rollouts.latest_groups", lambda *_: iter([]))
    client = stage.tenant()
    errors = tried_code.load_by_every_route(client, tasks.MODEL, "os.getcwd()")
    (pod,) = cluster.servers
    assert {route: error for route, error in errors.items() if pod not in error} == {}


@pytest.mark.services
@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_bundles_environments_crashes_and_deadlines_work_through_a_pod(cluster, stage, monkeypatch):
    client = stage.tenant()
    for value in ("0.25", "0.5"):
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            archive.writestr("value.txt", value)
        bundle = client.post("/v1/graders/bundles", files={"file": content.getvalue()}).json()["id"]
        for _ in range(2):
            reply = run(client, "float(open('value.txt').read())", bundle=bundle)
            assert reply.json()["reward"] == float(value)
        eventually(lambda: not list(cluster.folder.glob("sandbox-*/grader-*")))
    assert len(list(cluster.folder.glob("sandbox-*/bundle-*"))) == 1

    file = client.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": json.dumps(desk.ITEM).encode()})
    trial = {"environment": desk.python(), "file": file.json()["id"], "calls": [desk.add(2)], "answer": "done"}
    reply = client.post("/v1/environments/try", json=trial)
    assert reply.json().get("score") == 1, reply.text
    assert "crashed, exited" in run(client, "os._exit(1)").json()["metadata"]["error"]

    monkeypatch.setattr(slow_work, "MAX_SECONDS", 1)
    assert run(client, "time.sleep(600)").json()["error"]["code"] == "timeout"
    # The sandbox's own time limit is longer than this wait.
    eventually(lambda: not children_running(GRADER_WORKER), 3, "the end of the sandbox")
    assert len(stage.compute.starts) == 1


@pytest.mark.services
@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_pod_is_kept_through_a_long_run_and_replaced_if_it_is_lost(cluster, stage, monkeypatch):
    client = stage.tenant()
    pod = cluster.pod_of(run(client))
    cluster.servers[pod].shutdown()
    cluster.servers[pod].server_close()
    stage.compute.states[pod] = Observation("preempted")
    monkeypatch.setattr(service, "NEED_SECONDS", 1.5)
    monkeypatch.setattr(service, "RENEW_SECONDS", 0.1)
    replacement = cluster.pod_of(run(client, "time.sleep(2)"))
    assert stage.compute.starts == [pod, replacement] and stage.compute.names() == {replacement}
    eventually(lambda: not stage.compute.names())
