"""A replica's real nodes, started as pods are, with faults staged on them. `tests/cluster` runs jobs on real pods."""

import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from tests.support import tiny
from tests.support.processes import has_ended
from tests.support.server import eventually
from tunery.runner.pool_client import PoolClient
from tunery.schemas import attempts
from tunery.schemas import pool_operations as wire
from tunery.schemas.attempts import PEER_LOST_STATUS, PoolAccess, TrainingPoolSpec
from tunery.schemas.pool_layouts import PoolGpus
from tunery.schemas.pool_tickets import Ticket

PATIENCE = 1200
pytestmark = [pytest.mark.long, pytest.mark.timeout(2 * PATIENCE)]

VLLM = Path(__file__).parents[3] / "infra/vllm-on-cpu"
DATA = [
    wire.Datum(token_ids=[first, 2, 3], positions=[0, 1], targets=[2, 3], values={"weights": [1, 1]})
    for first in range(8)
]


class ControlPlane(ThreadingHTTPServer):
    """Gives the nodes their spec and their leader, since local compute starts only one node. It stops nothing."""

    def __init__(self, folder, rendezvous_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.rendezvous_port = rendezvous_port
        self.spec = None
        self.created = None
        self.leader = ""
        self.asked = []
        self.heartbeats = []
        self.nodes = []
        self.processes = []

    def start(self, entry, per_node=1, vllm=None):
        """Start two nodes. With a vLLM, the second is the sampler's."""
        gpus = PoolGpus(nodes=2, per_node=per_node, for_samplers=per_node if vllm else None)
        self.spec = TrainingPoolSpec(base_model=entry, key="key", gpus=gpus, vllm_command=vllm, max_rank=16)
        for node in range(2):
            variables = {
                attempts.URL_VARIABLE: f"http://127.0.0.1:{self.server_port}/{node}/",
                attempts.TOKEN_VARIABLE: "token",
                attempts.NODE_VARIABLE: str(node),
                attempts.RENDEZVOUS_PORT_VARIABLE: str(self.rendezvous_port),
            }
            (folder := self.folder / str(node)).mkdir()
            with (folder / "log").open("w") as log:
                command = [sys.executable, "-m", "tunery.training_pool"]
                self.nodes.append(subprocess.Popen(command, cwd=folder, env=os.environ | variables, stderr=log))
            self.processes.append(psutil.Process(self.nodes[-1].pid))

    def start_and_learn(self, entry, **options):
        """Start the nodes, and return the client of an adapter that has learned on all their ranks."""
        self.leader = "127.0.0.1"
        self.start(entry, **options)
        ports = eventually(lambda: self.heartbeats and self.heartbeats[-1]["ports"], PATIENCE)
        self.processes += [child for node in self.processes for child in node.children(recursive=True)]
        access = PoolAccess(url=f"http://127.0.0.1:{ports['engine']}", token=Ticket("job", "tenant").signed("key"))
        client = PoolClient(access, lambda: None)
        self.created = client.create(wire.Create(rank=4, alpha=8, seed=0))
        learn(client)
        return client

    def ending_of(self, node):
        """Wait for a node to end, and return its exit status and its last line."""
        status = self.nodes[node].wait(PATIENCE)
        return status, (self.folder / str(node) / "log").read_text().splitlines()[-1]

    def rank(self, rank):
        return next(each for each in self.processes if f"training rank {rank}" in " ".join(each.cmdline()))

    def wait_until_all_have_ended(self):
        eventually(lambda: all(has_ended(process.pid) for process in self.processes), PATIENCE)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply(self.server.leader if self.path.endswith("leader") else self.server.spec.model_dump_json())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.endswith("heartbeat"):
            self.server.heartbeats.append(body)
        self._reply("{}")

    def _reply(self, text):
        self.server.asked.append(self.path)
        with suppress(ConnectionError):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def rendezvous_port():
    """A port that stays bound, so that nothing else is given it while the leader starts. The leader can bind it too."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.fixture
def plane(tmp_path, rendezvous_port):
    with ControlPlane(tmp_path, rendezvous_port) as plane:
        threading.Thread(target=plane.serve_forever, args=[0.02], daemon=True).start()
        yield plane
        for process in plane.processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for node in plane.nodes:
            node.wait()
        plane.shutdown()


def learn(client):
    client.forward_backward(wire.ForwardBackward(data=DATA, loss=wire.TokenLoss(name="cross_entropy")))
    assert client.optim_step(wire.OptimStep(learning_rate=1e-3)).gradient_norm > 0


def sample(client):
    (row,) = client.sample(wire.Sample(prompts=[wire.Prompt(token_ids=[1, 2])], max_tokens=2))
    assert client.result(row).version == 1


def test_nodes_do_nothing_until_all_of_them_run_and_meanwhile_stop_when_told(plane, tiny_entry):
    plane.start(tiny_entry)
    eventually(lambda: {"/0/leader", "/1/leader"} <= set(plane.asked), PATIENCE)
    for node in range(2):
        plane.nodes[node].terminate()
        assert "was told to stop" in plane.ending_of(node)[1]
    assert set(plane.asked) == {"/0/leader", "/1/leader"}


def test_a_node_that_is_told_to_stop_works_on_and_does_not_outlive_a_frozen_leader(plane, tiny_entry):
    client = plane.start_and_learn(tiny_entry)
    plane.nodes[1].terminate()
    eventually(lambda: plane.heartbeats[-1]["pool"]["stopping"], PATIENCE)
    learn(client)
    assert "/1/heartbeat" not in plane.asked
    plane.processes[0].suspend()
    status, reason = plane.ending_of(1)
    assert status == PEER_LOST_STATUS
    assert reason.startswith("The leader, on node 0, was silent for 30 seconds")


def test_a_rank_that_is_killed_on_another_node_is_named_by_both_and_ends_every_process(plane, tiny_entry):
    plane.start_and_learn(tiny_entry, per_node=2)
    assert plane.heartbeats[-1]["pool"]["layout"]["learner_ranks"] == 4
    plane.rank(3).kill()
    reason = "Rank 3 on node 1 was killed by signal 9, perhaps for lack of memory."
    assert plane.ending_of(1) == (1, reason)
    assert plane.ending_of(0) == (PEER_LOST_STATUS, reason)
    plane.wait_until_all_have_ended()


def test_an_idle_replica_ends_when_a_node_is_frozen(plane, tiny_entry):
    plane.start_and_learn(tiny_entry)
    plane.processes[1].suspend()
    status, reason = plane.ending_of(0)
    assert status == PEER_LOST_STATUS
    assert reason.startswith("Rank 1 on node 1 was silent for 30 seconds")


def test_no_process_outlives_a_killed_leader(plane, tiny_entry):
    plane.start_and_learn(tiny_entry, per_node=2)
    plane.nodes[0].kill()
    assert plane.ending_of(1)[0] == PEER_LOST_STATUS
    plane.wait_until_all_have_ended()


def test_a_rank_that_is_killed_before_it_has_loaded_ends_the_replica(plane, tiny_entry):
    plane.leader = "127.0.0.1"
    plane.start(tiny_entry, per_node=2)

    def second_rank():
        with suppress(psutil.NoSuchProcess):  # a library may run a brief command as it is imported
            for child in plane.processes[0].children():
                if any(words in " ".join(child.cmdline()) for words in ("spawn_main", "training rank")):
                    return child
        return None

    eventually(second_rank, PATIENCE).kill()
    assert plane.ending_of(0) == (1, "Rank 1 on node 0 was killed by signal 9, perhaps for lack of memory.")
    assert plane.ending_of(1)[0] == PEER_LOST_STATUS


def test_a_samplers_node_whose_vllm_does_not_start_ends_the_replica_before_it_takes_a_job(plane, tiny_entry):
    plane.leader = "127.0.0.1"
    plane.start(tiny_entry, vllm="false")
    status, reason = plane.ending_of(0)
    assert status == 1 and "vLLM did not start" in reason
    assert plane.ending_of(1)[0] == PEER_LOST_STATUS
    assert not any(heartbeat["ports"] for heartbeat in plane.heartbeats)


def test_a_vllm_that_is_killed_on_another_node_ends_the_idle_replica(plane, tmp_path):
    sample(plane.start_and_learn(tiny.build(tmp_path / "model", head_size=32), vllm=str(VLLM)))
    assert [notice.key for notice in plane.created.notices] == ["layout"]
    for child in plane.processes[1].children():
        child.kill()
    status, reason = plane.ending_of(1)
    assert status == 1 and reason.startswith("Node 1 failed: ConnectionError") and "vLLM" in reason
    assert plane.ending_of(0) == (PEER_LOST_STATUS, reason)
