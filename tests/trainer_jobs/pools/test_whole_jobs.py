"""Real jobs of two tenants on a real training pool, through kills and cancellations."""

import sqlite3
from contextlib import closing

import pytest

from tests.support import tasks
from tests.support.server import Server, eventually

pytestmark = pytest.mark.services

POOL = "tunery.training_pool"
RUNNER = "tunery.runner train"
SLOW = tasks.LETTERS.replace("    return", "    __import__('time').sleep(0.02)\n    return")
ENDLESS = {"max_steps": 10_000, "eval_interval": 2, "validation": tasks.rows(1), "max_completion_tokens": 64}


@pytest.fixture
def server(tmp_path, tiny_entry):
    with Server(tmp_path / "data", tiny_entry, training_pool_idle_seconds=2) as server:
        yield server


def attempts(server, **columns):
    with closing(sqlite3.connect(server.folder / "tunery.db")) as database:
        database.row_factory = sqlite3.Row
        conditions = " AND ".join(f"{name} = :{name}" for name in columns)
        return database.execute(f"SELECT * FROM attempts WHERE {conditions} ORDER BY created_at", columns).fetchall()


class Job:
    """A job, of a tenant of its own, that trains until it is cancelled."""

    def __init__(self, server):
        self.server = server
        self.tenant = server.tenant()
        self.id = tasks.start(self.tenant, SLOW, **ENDLESS).id

    @property
    def runners(self):
        return attempts(self.server, kind="train", owner_id=self.id)

    def reach_a_charge(self, runner):
        """Wait until this one of the job's runners, counted from 0, has been billed at a checkpoint."""
        eventually(lambda: any(each["billed_seconds"] for each in self.runners[runner:]), 180)

    def cancel_and_check(self):
        """Each step must have been kept once, and no runner billed for more than its share or for a lost step."""
        self.tenant.sdk.jobs.cancel(self.id)
        steps = [data["step"] for data in self.tenant.metrics(self.id)]
        assert steps == list(range(len(steps)))
        *lost, last = self.runners
        assert all(runner["billed_seconds"] <= (runner["saved_seconds"] or 0) for runner in lost)
        assert last["billed_seconds"] == int(last["observed_seconds"])
        assert self.tenant.used("training_seconds") == sum(runner["billed_seconds"] for runner in self.runners)


def check_shares_and_scale_to_zero(server):
    eventually(lambda: all(replica["ended_at"] for replica in attempts(server, kind="learner")))
    assert not server.workloads()
    for replica in attempts(server, kind="learner"):
        shares = sum(runner["observed_seconds"] for runner in attempts(server, replica_id=replica["id"]))
        assert shares - 1e-6 <= (replica["busy_seconds"] or 0) < replica["ended_at"] - replica["created_at"]


def test_two_tenants_share_a_replica_survive_its_death_and_do_not_notice_each_others_end(server):
    first, second = Job(server), Job(server)
    first.reach_a_charge(0)
    eventually(lambda: second.runners)
    (pool,) = server.workloads(POOL)
    pool.kill()
    first.reach_a_charge(1)
    first.cancel_and_check()
    step = second.tenant.sdk.jobs.get(second.id).step
    eventually(lambda: second.tenant.sdk.jobs.get(second.id).step > step + 1)
    second.cancel_and_check()
    replicas = [replica["id"] for replica in attempts(server, kind="learner")]
    for job in (first, second):
        assert [(each["replica_id"], each["end_reason"]) for each in job.runners] == [
            (replicas[0], "interrupted"),
            (replicas[1], "stopped"),
        ]
    check_shares_and_scale_to_zero(server)


@pytest.mark.long
def test_a_killed_runner_resumes_on_the_same_replica_and_its_neighbour_goes_on(server):
    victim, neighbour = Job(server), Job(server)
    victim.reach_a_charge(0)
    neighbour.reach_a_charge(0)
    (runner,) = server.workloads(RUNNER, attempt=victim.runners[0]["id"])
    runner.kill()
    victim.reach_a_charge(1)
    victim.cancel_and_check()
    neighbour.cancel_and_check()
    assert (len(victim.runners), len(neighbour.runners), len(attempts(server, kind="learner"))) == (2, 1, 1)
    check_shares_and_scale_to_zero(server)


@pytest.mark.long
def test_a_replica_that_is_told_to_stop_lets_its_jobs_save_and_move(server):
    jobs = [Job(server), Job(server)]
    for job in jobs:
        job.reach_a_charge(0)
    (pool,) = server.workloads(POOL)
    pool.terminate()
    for job in jobs:
        job.reach_a_charge(1)
    assert pool not in server.workloads(POOL)
    for job in jobs:
        job.cancel_and_check()
        assert '"preempted": true' in job.runners[0]["result"] and len(job.runners) == 2
        assert not any("discarded_from_step" in event.data for event in job.tenant.sdk.jobs.events(job.id))
    check_shares_and_scale_to_zero(server)


@pytest.mark.long
def test_a_runner_with_no_operation_on_its_replica_also_leaves_one_that_is_told_to_stop(server):
    tenant = server.tenant()
    trainer = tenant.sdk.trainers.create("idle", model=tasks.MODEL)
    turn = {"prompt_token_ids": [1], "token_ids": [2], "logprobs": [-1], "trainer_step": 0}
    group = [{"reward": reward, "turns": [turn]} for reward in (0, 1)]
    step = tenant.http.post(f"/v1/trainers/{trainer.id}/steps", json={"groups": [group]}).json()
    eventually(lambda: tenant.http.get(f"/v1/trainer_steps/{step['id']}").json()["status"] == "succeeded", 120)
    (pool,) = server.workloads(POOL)
    pool.terminate()
    eventually(lambda: pool not in server.workloads(POOL), 30)
    assert '"preempted": true' in attempts(server, kind="train")[0]["result"]


@pytest.mark.long
def test_a_tenant_that_must_have_dedicated_compute_gets_a_replica_and_pays_for_its_graders_wait(server):
    tenants = [server.tenant(), server.tenant()]
    server.operator.tenants.update(tenants[0].id, requires_dedicated_compute=True)
    waiting = tasks.LETTERS.replace("    return", "    __import__('time').sleep(0.5)\n    return")
    started = [tasks.start(tenant, waiting, max_steps=3) for tenant in tenants]
    ended = [tenant.sdk.jobs.wait(job, timeout=180) for tenant, job in zip(tenants, started, strict=True)]
    assert [job.compute for job in ended] == ["dedicated", "shared"]
    assert [replica["tenant_id"] for replica in attempts(server, sole_job_id=ended[0].id)] == [tenants[0].id]
    assert tenants[0].used("training_seconds") > tenants[1].used("training_seconds")
    eventually(lambda: not server.workloads())
