"""Training pools, with the test playing their replicas and runners. `test_whole_jobs.py` runs real ones."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support import tasks
from tunery.accounts import tenants
from tunery.catalog import service as catalog
from tunery.core import attempts
from tunery.core.compute.local_gpus import WAITING_FOR_GPU
from tunery.core.compute.types import Observation
from tunery.core.tables import AttemptRow
from tunery.schemas.deployments import ReplicaRange
from tunery.schemas.pool_tickets import Ticket
from tunery.schemas.tenants import TenantChanges
from tunery.trainer_jobs.jobs import reconciler as job_reconciler
from tunery.trainer_jobs.jobs import service as jobs
from tunery.trainer_jobs.pools import reconciler
from tunery.trainer_jobs.pools import service as pools
from tunery.trainer_jobs.pools.tables import TrainingPoolRow
from tunery.trainer_jobs.review import revisions

pytestmark = pytest.mark.long_on("postgres")

READY = {"progress": 1, "ports": {"engine": 7, "agent": 7}}
KILLED = Observation("exited", "it was killed by signal 9")
NO_GPU = Observation("pending", "a machine with a free GPU", "unschedulable")


class Job:
    """An admitted job of a tenant of its own."""

    def __init__(self, stage, **options):
        self.stage = stage
        self.client = stage.tenant()
        self.id = stage.admit(stage.submit(self.client, **options))

    @property
    def shown(self):
        return self.client.get(f"/v1/fine_tuning/jobs/{self.id}").json()

    @property
    def billed(self):
        return sum(line["quantity"] for line in self.client.get("/v1/usage").json()["data"])

    @property
    def runner(self):
        return self.stage.attempt(self.id)

    @property
    def replica(self):
        return self.stage.replica(self.id)

    @property
    def pool(self):
        """A client that speaks as the job's replica."""
        return self.stage.as_attempt(self.replica.id)

    def lose_replica(self, observation=KILLED, ready=True):
        if ready:
            self.pool.post("heartbeat", json=READY).raise_for_status()
        self.stage.compute.states[self.replica.id] = observation
        self.stage.reconcile()


def report(job, shares, age=1000, **more):
    """Send the heartbeat of a replica that is `age` seconds old. `shares` maps runners' ids to (seconds, saved)."""
    job.stage.change(AttemptRow, job.replica.id, created_at=time.time() - age)
    pool = {
        "shares": {runner: {"seconds": seconds, "saved_seconds": saved} for runner, (seconds, saved) in shares.items()},
        "busy_seconds": sum(seconds for seconds, _ in shares.values()),
    }
    return job.pool.post("heartbeat", json=READY | {"pool": pool | more}).raise_for_status().json()


def commands(job):
    return job.stage.workload(job.id).post("heartbeat", json={"progress": 1}).json()["commands"]


def replicas(stage):
    return stage.compute.names() - stage.workloads_but_pools()


def scale(stage, **bounds):
    with stage.platform.db.write() as session:
        pool_id = pools.scale_pool(stage.platform, session, tasks.MODEL, ReplicaRange(**bounds)).id
    stage.reconcile()
    return pool_id


def test_a_replica_loads_during_admission_serves_two_tenants_and_stops_once_it_has_been_idle(stage):
    stage.platform.settings.training_pool_idle_seconds = 0
    waiting = stage.submit(stage.tenant())
    stage.reconcile()
    (early,) = replicas(stage)
    stage.platform.settings.training_pool_idle_seconds = 300
    stage.admit(waiting)
    job = Job(stage)
    assert stage.replica(waiting).id == job.replica.id == early
    assert stage.compute.workloads[early].tenant_id is None

    assert stage.workload(job.id).get("pool").content == b""
    job.pool.post("heartbeat", json=READY)
    access = stage.workload(job.id).get("pool").json()
    spec = job.pool.get("spec").json()
    assert (access["url"], spec["max_adapters"], spec["sole_job"]) == ("http://127.0.0.1:7", 8, None)
    assert Ticket.read(access["token"], spec["key"]) == Ticket(job.runner.id, job.runner.tenant_id)
    assert [job.pool.get(route).status_code for route in ("pool", "step", "inputs/training_file")] == [403, 403, 404]

    stage.finish(waiting)
    stage.finish(job.id)
    assert replicas(stage) == {early}
    stage.platform.settings.training_pool_idle_seconds = 0
    stage.reconcile()
    assert not stage.compute.names()


def test_a_replica_that_loaded_during_a_long_admission_is_kept_until_the_job_is_placed(stage, monkeypatch):
    stage.platform.settings.training_pool_idle_seconds = 0
    job = stage.submit(stage.tenant())
    stage.reconcile()
    (early,) = replicas(stage)
    with monkeypatch.context() as patch:  # the pool's reconciler gets there before the job's next step
        patch.setattr(job_reconciler, "_wait_for_turn", lambda *_: 60)
        stage.admit(job)
    assert stage.job(job).status == "queued"
    stage.reconcile()
    assert stage.replica(job).id == early


def test_a_job_pays_for_its_share_up_to_each_save_rounded_down_and_never_for_waiting(stage):
    job, other = Job(stage), Job(stage)
    stage.change(AttemptRow, job.runner.id, heartbeat_at=time.time() - 2)
    stage.workload(job.id).post("heartbeat", json={"progress": 1})
    assert job.runner.observed_seconds == 0
    report(job, {job.runner.id: (12.5, 10.9), other.runner.id: (5, 0)})
    report(job, {job.runner.id: (3, 2)})  # a late report
    stage.checkpoint(job.id, 1, later_seconds=60).raise_for_status()
    assert (job.billed, other.billed) == (10, 0)

    old_runner = job.runner.id
    stage.crash(job.id)
    reply = report(job, {old_runner: (20, 20), job.runner.id: (4.2, 4.2), other.runner.id: (6, 0)})
    assert reply["ended"] == [old_runner]
    stage.finish(job.id)
    assert job.billed == 14

    jobs.request_cancel(stage.platform, other.runner.tenant_id, other.id)
    report(other, {other.runner.id: (50, 0)})
    stage.reconcile()
    assert (other.shown["status"], other.billed) == ("cancelled", 6)


def test_shares_never_come_to_more_than_the_replica_has_run_for_nor_reach_a_job_on_another(stage):
    job, other, elsewhere = Job(stage), Job(stage), Job(stage, base_bits=8)
    claimed = {each.runner.id: (40, 40) for each in (job, other, elsewhere)}
    assert report(job, claimed, age=50)["ended"] == [elsewhere.runner.id]
    assert 50 <= job.runner.saved_seconds + other.runner.saved_seconds <= time.time() - job.replica.created_at
    assert elsewhere.runner.observed_seconds == 0


def test_a_budget_follows_the_share(stage):
    job = Job(stage)
    job.client.patch(f"/v1/fine_tuning/jobs/{job.id}", json={"budget_micros": 1000}).raise_for_status()
    for seconds, paused_for in [(9, None), (10, "budget")]:
        report(job, {job.runner.id: (seconds, 0)})
        stage.reconcile()
        assert job.shown["paused_for"] == paused_for


def test_a_dedicated_job_has_a_replica_that_ends_with_it_and_pays_by_the_clock(stage):
    job, other = Job(stage, compute="dedicated", lora_rank=2, lora_alpha=4), Job(stage)
    replica = job.replica.id
    assert (job.shown["compute"], other.shown["compute"]) == ("dedicated", "shared") and other.replica.id != replica
    assert stage.compute.workloads[replica].tenant_id == job.runner.tenant_id
    assert job.pool.get("spec").json()["sole_job"]["hyperparameters"]["lora_rank"] == 2
    report(job, {job.runner.id: (500, 500)})
    for held_up in (True, False):
        stage.change(AttemptRow, job.runner.id, heartbeat_at=time.time() - 1.01)
        stage.workload(job.id).post("heartbeat", json={"progress": 1, "held_up": held_up})
        assert bool(job.runner.observed_seconds) is not held_up
    stage.finish(job.id)
    assert job.billed in (2, 3) and replica not in replicas(stage)

    fork = f"/v1/fine_tuning/jobs/{job.id}/fork"
    shown = [job.client.post(fork, json=body).json()["compute"] for body in ({}, {"compute": "shared"})]
    assert shown == ["dedicated", "shared"]


def test_an_operator_can_require_dedicated_compute_of_new_jobs_trainers_and_restarts(stage):
    job = Job(stage)
    tenants.change_tenant(stage.platform, job.runner.tenant_id, TenantChanges(requires_dedicated_compute=True))
    stage.reconcile()
    assert job.shown["compute"] == "shared"
    stage.crash(job.id)
    assert (job.shown["compute"], job.replica.sole_job_id) == ("dedicated", job.id)
    assert stage.workload(job.id).get("spec").json()["compute"] == "dedicated"
    assert stage.job(stage.submit(job.client)).options == {"compute": "dedicated"}
    assert job.client.post("/v1/trainers", json={"name": "t", "model": tasks.MODEL}).json()["compute"] == "dedicated"


def test_a_job_that_needs_a_machine_is_not_overtaken_and_takes_it_as_soon_as_it_is_idle(stage):
    stage.platform.settings.max_running_jobs = 1
    running, needy, joining = Job(stage), Job(stage, compute="dedicated"), Job(stage)
    assert needy.shown["waiting_for"].startswith("free capacity")
    assert joining.shown["waiting_for"].startswith("its turn")
    stage.finish(running.id)
    assert (stage.running(), replicas(stage)) == ([needy.id], {needy.replica.id})
    stage.finish(needy.id)
    assert (stage.running(), replicas(stage)) == ([joining.id], {joining.replica.id})


def test_losing_a_shared_replica_costs_no_retry_until_the_job_has_been_moved_to_its_own(stage):
    stage.platform.settings.max_retries = 1
    job, neighbour = Job(stage), Job(stage)
    report(job, {job.runner.id: (30, 0)})
    job.lose_replica(Observation("exited", "it exited: a neighbour's secret"))
    stage.checkpoint(neighbour.id, 1)
    job.lose_replica(Observation("exited", "it ran out of memory", "out_of_memory"))
    assert (job.replica.sole_job_id, neighbour.replica.sole_job_id) == (job.id, None)
    assert (job.shown["compute"], stage.job(job.id).failures) == ("shared", 0)
    assert "secret" not in job.client.get(f"/v1/fine_tuning/jobs/{job.id}/events").text
    job.lose_replica()
    job.lose_replica()
    assert (job.shown["error"]["code"], job.billed) == ("workload_failed", 0)
    assert neighbour.shown["status"] == "running"


@pytest.mark.long
def test_an_error_that_ends_a_shared_replica_at_work_fails_none_of_its_jobs(stage):
    job = Job(stage)
    job.pool.post("heartbeat", json=READY)
    job.pool.post("result", json={"error": {"code": "base_model_failed", "message": "Broken."}})
    stage.reconcile()
    assert (job.shown["status"], job.runner.number, job.replica.sole_job_id) == ("running", 3, None)


@pytest.mark.parametrize(
    ("reporter", "code", "tries"),
    [("replica", "base_model_failed", 1), ("replica", "does_not_fit", 2), ("runner", "out_of_memory", 2)],
)
def test_an_error_fails_the_job_unbilled_but_one_of_memory_is_first_tried_alone(stage, reporter, code, tries):
    job = Job(stage)
    for number in range(tries):
        assert job.replica.sole_job_id == [None, job.id][number]
        stage.observe_seconds(job.id, 9)
        workload = job.pool if reporter == "replica" else stage.workload(job.id)
        workload.post("result", json={"error": {"code": code, "message": "Why.", "param": "model"}})
        stage.reconcile()
    assert (job.shown["error"], job.billed) == ({"code": code, "message": "Why.", "param": "model"}, 0)


@pytest.mark.long
def test_a_replica_that_never_gets_ready_uses_up_its_jobs_retries(stage):
    job = Job(stage)
    for _ in range(stage.platform.settings.max_retries + 1):
        job.lose_replica(ready=False)
    assert "killed by signal 9" in job.shown["error"]["message"] and not stage.compute.names()


@pytest.mark.long
def test_a_job_shows_what_its_replica_waits_for_and_fails_when_that_takes_too_long(stage):
    job, pausing = Job(stage), Job(stage)
    job.lose_replica(NO_GPU, ready=False)
    stage.reconcile()
    assert (job.shown["status"], job.shown["waiting_for"]) == ("queued", NO_GPU.detail)
    revisions.request_pause(stage.platform, pausing.runner.tenant_id, pausing.id)
    stage.change(AttemptRow, job.replica.id, waiting_since=1)
    stage.reconcile()
    assert (job.shown["error"]["code"], pausing.shown["status"]) == ("unschedulable", "paused")


@pytest.mark.long
def test_on_a_cluster_an_idle_replica_stops_for_a_pod_that_finds_no_machine(stage):
    stage.finish(Job(stage).id)
    job = Job(stage, base_bits=8)
    stage.platform.settings.compute = "kubernetes"
    job.lose_replica(NO_GPU, ready=False)
    stage.reconcile()
    assert replicas(stage) == {job.replica.id}


def test_only_a_replicas_own_jobs_hear_that_it_waits_for_the_gpus_memory(stage):
    first, second = Job(stage), Job(stage, compute="dedicated")
    for _ in range(2):
        second.pool.post("events", json={"key": "busy-gpu", "message": "Waiting for the GPU."}).raise_for_status()
    events = [job.client.get(f"/v1/fine_tuning/jobs/{job.id}/events").text for job in (first, second)]
    assert [text.count("Waiting for the GPU.") for text in events] == [0, 1]


@pytest.mark.parametrize("minimum", [0, 1])
def test_an_idle_replica_gives_this_machines_gpu_up_to_a_job_that_waits_for_one(stage, monkeypatch, minimum):
    first, second = Job(stage), Job(stage, compute="dedicated")
    gpu_model = SimpleNamespace(hardware=SimpleNamespace(device="cuda"))
    monkeypatch.setattr(reconciler, "catalog", SimpleNamespace(get=lambda *_: gpu_model))
    idle = first.replica
    stage.change(TrainingPoolRow, idle.owner_id, min_replicas=minimum)
    report(first, {})
    stage.finish(first.id)
    assert idle.id in replicas(stage)
    stage.compute.states[second.replica.id] = Observation("pending", WAITING_FOR_GPU, "queued")
    stage.reconcile()
    stage.reconcile()
    assert (second.shown["status"], second.shown["waiting_for"]) == ("queued", "a free GPU")
    assert idle.id not in replicas(stage) and second.replica.id in replicas(stage)


def test_a_busy_replica_takes_no_more_jobs_while_another_job_waits_for_this_machines_gpu(stage, monkeypatch):
    first, second = Job(stage), Job(stage, compute="dedicated")
    gpu_model = SimpleNamespace(hardware=SimpleNamespace(device="cuda"))
    monkeypatch.setattr(reconciler, "catalog", SimpleNamespace(get=lambda *_: gpu_model))
    report(first, {})
    stage.compute.states[second.replica.id] = Observation("pending", WAITING_FOR_GPU, "queued")
    stage.reconcile()
    stage.reconcile()
    newcomer = stage.admit(stage.submit(stage.tenant()))
    assert (first.shown["status"], stage.job(newcomer).status) == ("running", "queued")


def test_the_minimum_gives_this_machines_gpu_up_to_an_engine_and_then_comes_back(stage, monkeypatch):
    job = Job(stage)
    gpu_model = SimpleNamespace(hardware=SimpleNamespace(device="cuda"))
    monkeypatch.setattr(reconciler, "catalog", SimpleNamespace(get=lambda *_: gpu_model))
    stage.change(TrainingPoolRow, job.replica.owner_id, min_replicas=1)
    report(job, {})
    stage.finish(job.id)
    with stage.platform.db.write() as session:
        engine_id = attempts.begin(session, "engine", "a-pool", None).id
    for waiting_for, kept in [(WAITING_FOR_GPU, 0), (None, 1)]:
        stage.change(AttemptRow, engine_id, waiting_for=waiting_for)
        stage.reconcile()
        stage.reconcile()
        assert len(replicas(stage)) == kept


def test_a_replica_with_other_gpus_than_the_operator_now_gives_takes_no_more_jobs(stage):
    first = Job(stage)
    stage.platform.settings.training_cpu_ranks = 2
    stage.reconcile()
    second = Job(stage)
    assert [job.replica.pool_gpus.count for job in (first, second)] == [1, 2]


def test_a_replica_that_is_told_to_stop_takes_no_more_jobs_and_stays_until_its_own_have_saved(stage):
    job = Job(stage)
    stopping = job.replica.id
    report(job, {})
    assert not commands(job)
    report(job, {job.runner.id: (30, 30)}, stopping=True)
    newcomer = Job(stage)
    assert (commands(job), commands(newcomer)) == (["preempt"], [])
    assert replicas(stage) == {stopping, newcomer.replica.id} and len(replicas(stage)) == 2
    stage.checkpoint(job.id, 1, dropped_seconds=8)
    stage.workload(job.id).post("result", json={"preempted": True})
    stage.reconcile()
    assert (job.billed, stage.job(job.id).failures, replicas(stage)) == (22, 0, {job.replica.id})


@pytest.mark.long
def test_a_replica_that_was_planned_for_other_limits_takes_no_more_jobs(stage):
    job = Job(stage)
    stage.platform.settings.max_lora_rank = 128
    stage.reconcile()
    assert [each.pool.get("spec").json()["max_rank"] for each in (job, Job(stage))] == [64, 128]


@pytest.mark.long
def test_the_operators_minimum_stays_warm_gives_way_comes_back_and_ends_with_the_model(stage):
    stage.platform.settings.max_running_jobs = 1
    stage.platform.settings.training_pool_idle_seconds = 0
    pool_id = scale(stage, min_replicas=1)
    (kept,) = replicas(stage)
    job = Job(stage, compute="dedicated")
    assert replicas(stage) == {job.replica.id} != {kept}
    stage.finish(job.id)
    (restarted,) = replicas(stage)

    stage.compute.states[restarted] = KILLED
    stage.change(TrainingPoolRow, pool_id, failures=9)
    stage.reconcile()
    assert not replicas(stage), "it waits before it tries again"
    scale(stage)
    assert replicas(stage)
    catalog.retire(stage.platform, tasks.MODEL)
    pools.follow_catalog(stage.platform, tasks.MODEL)
    stage.reconcile()
    assert not replicas(stage)


@pytest.mark.long
def test_the_operators_maximum_holds_jobs_back_until_it_is_raised(stage):
    stage.platform.settings.max_jobs_per_replica = 1
    scale(stage, max_replicas=1)
    _, waiting = Job(stage), Job(stage)
    assert "this model's pool trains 1 at a time" in waiting.shown["waiting_for"]
    scale(stage, max_replicas=2)
    assert waiting.shown["status"] == "running"


def test_a_runner_of_the_previous_release_holds_a_machine_and_is_billed_as_before(stage):
    stage.platform.settings.max_running_jobs = 1
    old = Job(stage)
    stage.change(AttemptRow, old.runner.id, replica_id=None, compute=None, heartbeat_at=time.time() - 1.01)
    stage.workload(old.id).post("heartbeat", json={"progress": 1})
    stage.platform.settings.training_pool_idle_seconds = 0
    stage.reconcile()
    new = Job(stage)
    assert new.shown["waiting_for"].startswith("free capacity")
    stage.finish(old.id)
    assert old.billed in (2, 3) and new.shown["status"] == "running"


@pytest.mark.services
@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
def test_heartbeats_checkpoints_and_crashes_at_once_neither_deadlock_nor_lose_a_share(stage):
    steady, crashing = Job(stage), Job(stage)
    runner = stage.workload(steady.id)
    runner_id = steady.runner.id

    def as_replica():
        for seconds in range(1, 31):
            report(steady, {runner_id: (seconds, seconds)})

    def as_runner():
        for step in range(1, 9):
            runner.post("heartbeat", json={"progress": step}).raise_for_status()
            stage.checkpoint(steady.id, step).raise_for_status()

    with ThreadPoolExecutor(2) as threads:
        running = [threads.submit(as_replica), threads.submit(as_runner)]
        for _ in range(2):
            stage.crash(crashing.id)
    for each in running:
        each.result()
    stage.finish(steady.id)
    assert steady.billed == 30
