"""Real jobs on a training pool whose replica has several ranks, each a process, over gloo."""

import json
import sqlite3
import threading
from contextlib import closing

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.support import outside, tasks
from tests.support.server import Server, eventually

PATIENCE = 600
pytestmark = [pytest.mark.services, pytest.mark.timeout(2 * PATIENCE)]

STEPS = 4  # of two rows each, so that every row is seen once
JOB = {"model": tasks.MODEL, "seed": 1, "max_steps": STEPS, "data": tasks.rows(2 * STEPS), **tasks.QUICK}
LEADER = "tunery.training_pool"
SECOND_RANK = "tunery: training rank 1"


class Grader:
    """An HTTP grader that scores letters. While `is_open` is clear, it holds up the third step before that learns."""

    def __init__(self, service):
        service.answer = self._answer
        self.spec = {"type": "http", "url": service.url}
        self.is_open = threading.Event()
        self.is_open.set()
        self.is_holding = threading.Event()
        self._rows = set()

    def close(self):
        self._rows = set()
        self.is_open.clear()

    def _answer(self, body):
        self._rows.add(body["item"]["at"])
        if len(self._rows) > 4 and not self.is_open.is_set():
            self.is_holding.set()
            self.is_open.wait(PATIENCE)
        return 200, {"score": sum(c.isascii() and c.isalpha() for c in body["sample"]["output_text"]) / 8}


@pytest.fixture
def grader():
    with outside.running() as service:
        grader = Grader(service)
        yield grader
        grader.is_open.set()


@pytest.fixture
def serve(tmp_path, tiny_entry, grader):
    def serve(ranks, **settings):
        settings |= {"allowed_destinations": grader.spec["url"], "checkpoint_seconds": 0.001}
        return Server(tmp_path / "data", tiny_entry, training_cpu_ranks=ranks, **settings)

    return serve


@pytest.fixture(scope="module")
def on_one_rank(server, tmp_path_factory):
    """The weights that `JOB` ends with on a replica that has one process."""
    tenant = server.tenant()
    job = tenant.sdk.jobs.create(grader=tasks.python(tasks.LETTERS), **JOB)
    return final_weights(tenant, job, tmp_path_factory.mktemp("one-rank"))


def final_weights(tenant, job, folder):
    """Return the B matrices of a job's adapter, which start at zero, so that all of them is what it learned."""
    job = tenant.sdk.jobs.wait(job, timeout=PATIENCE)
    assert job.status == "succeeded", job.error
    tensors = load_file(tenant.sdk.adapters.download(job.fine_tuned_model, folder) / "adapter_model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors) if "lora_B" in name])


def assert_same(found, expected):
    assert expected.norm() > 0
    assert (found - expected).norm() < 1e-3 * expected.norm()


def attempts(server, kind):
    with closing(sqlite3.connect(server.folder / "tunery.db")) as database:
        database.row_factory = sqlite3.Row
        return database.execute("SELECT * FROM attempts WHERE kind = ? ORDER BY created_at", [kind]).fetchall()


def messages(tenant, job):
    return [event.message for event in tenant.sdk.jobs.events(job)]


def hold_at_third_step(server, grader, **options):
    """Start `JOB`, and return its tenant and itself once it has a checkpoint and its third step waits for grades."""
    tenant = server.tenant()
    grader.close()
    job = tenant.sdk.jobs.create(grader=grader.spec, **JOB, **options)
    assert grader.is_holding.wait(PATIENCE)
    eventually(lambda: tenant.sdk.jobs.checkpoints(job), PATIENCE)
    return tenant, job


def check_steps_and_charges(server, tenant, job):
    assert [data["step"] for data in tenant.metrics(job)] == list(range(1, STEPS + 1))
    lost, last = attempts(server, "train")
    assert lost["replica_id"] != last["replica_id"]
    assert lost["billed_seconds"] <= lost["saved_seconds"] < lost["observed_seconds"]  # the lost step is not paid for
    assert tenant.used("training_seconds") == 2 * (lost["billed_seconds"] + last["billed_seconds"])


@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=pytest.mark.long)])
def test_two_tenants_share_two_ranks_and_learn_what_one_rank_would(serve, on_one_rank, tmp_path, sharded):
    with serve(2, always_shard=sharded) as server:
        tenants = [server.tenant(), server.tenant()]
        jobs = [tenant.sdk.jobs.create(grader=tasks.python(tasks.LETTERS), **JOB) for tenant in tenants]
        for tenant, job in zip(tenants, jobs, strict=True):
            assert_same(final_weights(tenant, job, tmp_path / job.id), on_one_rank)
        (replica,) = attempts(server, "learner")
        layout = json.loads(replica["layout"])
        assert (layout["learner_ranks"], layout["ranks_per_copy"]) == (2, 2 if sharded else 1)
        told = messages(tenants[1], jobs[1])
        assert layout["explanation"] in told
        assert any("general path" in message for message in told) == sharded
        processes = [*server.workloads(LEADER), *server.workloads(SECOND_RANK)]
        sockets = [each for process in processes for each in process.net_connections()]
        assert len(processes) == 2
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


@pytest.mark.long
@pytest.mark.parametrize("sharded", [False, True])
def test_a_job_whose_rank_is_killed_in_mid_step_goes_on_from_its_checkpoint(
    serve, grader, on_one_rank, tmp_path, sharded
):
    with serve(2, always_shard=sharded, heartbeat_timeout_seconds=PATIENCE) as server:
        tenant, job = hold_at_third_step(server, grader)
        (rank,) = server.workloads(SECOND_RANK)
        rank.suspend()
        busy_seconds = attempts(server, "learner")[0]["busy_seconds"]
        grader.is_open.set()
        # The leader's meter runs for as long as an operation waits for the other rank.
        eventually(lambda: attempts(server, "learner")[0]["busy_seconds"] > busy_seconds + 3, PATIENCE)
        assert tenant.sdk.jobs.get(job).step == 2
        rank.kill()
        assert_same(final_weights(tenant, job, tmp_path / "adapter"), on_one_rank)
        assert "Rank 1 was killed by signal 9" in attempts(server, "learner")[0]["ending"]
        assert any("failed. It will resume from step" in message for message in messages(tenant, job))
        check_steps_and_charges(server, tenant, job)


@pytest.mark.long
def test_a_frozen_rank_ends_its_replica_and_a_dedicated_job_is_told_which(serve, grader, on_one_rank, tmp_path):
    with serve(2) as server:
        tenant, job = hold_at_third_step(server, grader, compute="dedicated")
        (rank,) = server.workloads(SECOND_RANK)
        rank.suspend()
        grader.is_open.set()
        assert_same(final_weights(tenant, job, tmp_path / "adapter"), on_one_rank)
        assert any("Rank 1 was silent for 30 seconds" in message for message in messages(tenant, job))
        assert rank not in server.workloads()


@pytest.mark.long
def test_a_rank_that_is_told_to_stop_works_on_until_its_job_has_saved(serve, grader, on_one_rank, tmp_path):
    with serve(2) as server:
        tenant, job = hold_at_third_step(server, grader)
        (rank,) = server.workloads(SECOND_RANK)
        rank.terminate()
        eventually(lambda: attempts(server, "learner")[0]["evicted_at"], PATIENCE)
        wait_until_the_runner_has_heard(server)
        grader.is_open.set()
        assert_same(final_weights(tenant, job, tmp_path / "adapter"), on_one_rank)
        assert '"preempted": true' in attempts(server, "train")[0]["result"]
        assert attempts(server, "learner")[0]["end_reason"] == "stopped"


@pytest.mark.long
def test_a_job_that_is_paused_on_four_ranks_resumes_on_one(serve, grader, on_one_rank, tmp_path):
    with serve(4, always_shard=True) as server:
        tenant, job = hold_at_third_step(server, grader)
        tenant.sdk.jobs.pause(job)
        wait_until_the_runner_has_heard(server)
        grader.is_open.set()
        eventually(lambda: tenant.sdk.jobs.get(job).status == "paused", PATIENCE)
        server.stop()
        server.environment["TUNERY_TRAINING_CPU_RANKS"] = "1"
        server.start()
        tenant.sdk.jobs.resume(job)
        assert_same(final_weights(tenant, job, tmp_path / "adapter"), on_one_rank)
        first, second = attempts(server, "learner")
        assert json.loads(first["layout"])["learner_ranks"] == 4
        assert not json.loads(second["layout"] or "null")


def wait_until_the_runner_has_heard(server):
    """Wait for two more heartbeats of the first runner. The second shows that it has read the reply to the first."""

    def latest():
        runner = attempts(server, "train")[0]
        return None if runner["ended_at"] else runner["heartbeat_at"]

    for _ in range(2):
        eventually(lambda earlier=latest(): latest() != earlier or earlier is None, PATIENCE)  # noqa: B008
