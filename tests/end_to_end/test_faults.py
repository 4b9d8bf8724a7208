"""Real processes, really killed.

The jobs have dedicated compute, so their replicas end with them. `tests/trainer_jobs/pools` kills shared ones.
"""

import signal
import sqlite3
import time
from contextlib import closing

import pytest

from tests.support import tasks
from tests.support.server import Server, eventually

pytestmark = pytest.mark.services

STEPS = 16
SLOW = tasks.LETTERS.replace("    return", "    __import__('time').sleep(0.03)\n    return")
RUNNER = "tunery.runner train"


@pytest.fixture
def server(tmp_path, tiny_entry):
    with Server(tmp_path / "data", tiny_entry, heartbeat_timeout_seconds=8) as server:
        yield server


@pytest.fixture
def tenant(server):
    return server.tenant()


def start(tenant, source=SLOW, **options):
    usual = {"validation": tasks.rows(2), "max_steps": STEPS, "eval_interval": 4, "compute": "dedicated"}
    # With one worker, a slow grader leaves time for the fault, and a grader with state sees every answer.
    return tasks.start(tenant, source, max_grader_workers=1, **usual | options)


def start_and_reach(tenant, step, **options):
    job = start(tenant, **options)
    eventually(lambda: tenant.sdk.jobs.get(job).step >= step, 120)
    return job


def weights(tenant, job, folder):
    return (tenant.sdk.adapters.download(job.fine_tuned_model, folder) / "adapter_model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_entry):
    folder = tmp_path_factory.mktemp("unbroken")
    with Server(folder / "data", tiny_entry) as server:
        tenant = server.tenant()
        return weights(tenant, tenant.sdk.jobs.wait(start(tenant, tasks.LETTERS, compute="shared")), folder / "adapter")


@pytest.fixture
def finish(server, tenant, unbroken, tmp_path):
    """The job must end as if nothing had happened. Returns its training attempts' observed and billed seconds."""

    def run(job):
        job = tenant.sdk.jobs.wait(job, timeout=180)
        eventually(lambda: not server.workloads())
        assert [data["step"] for data in tenant.metrics(job)] == list(range(STEPS + 1))
        assert weights(tenant, job, tmp_path / "adapter") == unbroken  # so the optimiser's state came back too
        with closing(sqlite3.connect(server.folder / "tunery.db")) as db:
            query = "SELECT observed_seconds, billed_seconds FROM attempts WHERE kind = 'train' ORDER BY number"
            attempts = db.execute(query).fetchall()
        assert tenant.used("training_seconds") == sum(billed for _, billed in attempts)
        assert all(billed < observed + 1 for observed, billed in attempts)
        return attempts

    return run


def test_runner_killed_in_mid_job(server, tenant, finish):
    job = start_and_reach(tenant, 6)
    eventually(lambda: tenant.sdk.jobs.checkpoints(job))  # training goes on while a checkpoint uploads
    (runner,) = server.workloads(RUNNER)
    runner.kill()
    eventually(lambda: "resume from step" in str(tenant.sdk.jobs.events(job)))
    billed_at_crash = tenant.used("training_seconds")
    (_, first_billed), _ = finish(job)
    assert first_billed == billed_at_crash > 0


@pytest.mark.long
def test_runner_frozen_in_mid_job(server, tenant, finish):
    job = start_and_reach(tenant, 6)
    (runner,) = server.workloads(RUNNER)
    runner.suspend()
    assert len(finish(job)) == 2
    assert "no heartbeat" in str(tenant.sdk.jobs.events(job))


def test_server_killed_in_mid_job_adopts_its_runner_and_bills_no_downtime(server, tenant, finish):
    job = start_and_reach(tenant, 6)
    (runner,) = server.workloads(RUNNER)
    server.stop(signal.SIGKILL)
    time.sleep(10)
    server.start()
    [(_, billed)] = finish(job)
    assert billed < time.time() - runner.create_time() - 10


@pytest.mark.long
def test_server_and_runner_killed_together(server, tenant, finish):
    job = start_and_reach(tenant, 6)
    server.stop(signal.SIGKILL)
    server.workloads(RUNNER)[0].kill()
    server.start()
    assert len(finish(job)) == 2


@pytest.mark.long
def test_server_stopped_politely_leaves_nothing_and_resumes(server, tenant, finish):
    job = start_and_reach(tenant, 6)
    server.stop()
    assert not server.workloads()
    server.start()
    assert len(finish(job)) == 2


@pytest.mark.long
def test_server_that_never_returns_leaves_nothing_running(server, tenant):
    tenant.sdk.chat(tasks.MODEL, "start an engine", max_tokens=1)
    start_and_reach(tenant, 1)
    assert len(server.workloads()) == 5
    server.stop(signal.SIGKILL)
    eventually(lambda: not server.workloads(), 90)


def test_usage_reported_before_a_kill_is_in_the_ledger_after_it(server, tenant):
    first = tenant.sdk.chat(tasks.MODEL, "hello", max_tokens=5, temperature=0)
    engines = server.workloads()
    server.stop(signal.SIGKILL)
    server.start()
    assert tenant.used("output_tokens") == first.usage.completion_tokens
    assert tenant.sdk.chat(tasks.MODEL, "hello", max_tokens=5, temperature=0).text == first.text
    assert server.workloads() == engines


@pytest.mark.long
def test_engine_frozen_under_a_request(server, tenant):
    before = tenant.sdk.chat(tasks.MODEL, "hello", max_tokens=5, temperature=0).text
    server.workloads("tunery.engine.server")[0].suspend()
    assert tenant.sdk.chat(tasks.MODEL, "hello", max_tokens=5, temperature=0).text == before


@pytest.mark.long
def test_cancel_stops_compute_and_billing_and_keeps_the_checkpoint(server, tenant):
    job = start_and_reach(tenant, 6, max_steps=10_000)
    eventually(lambda: tenant.sdk.jobs.checkpoints(job))
    assert tenant.openai.fine_tuning.jobs.cancel(job.id).status == "cancelled"
    eventually(lambda: not server.workloads(), 2)
    billed = tenant.used("training_seconds")
    time.sleep(3)
    assert tenant.used("training_seconds") == billed > 0
    assert tenant.sdk.chat(tenant.sdk.jobs.checkpoints(job)[0].fine_tuned_model_checkpoint, "hi", max_tokens=3).choices


@pytest.mark.long
def test_best_and_last_checkpoints_are_both_served_when_validation_peaks_mid_run(tenant):
    peaked = tasks.LETTERS.replace("    return", "    if 'valid' in item:\n        return next(VALID)\n    return")
    source = f"VALID = iter([0, 0.1, 0.9, 0.3, 0.4, 0.2, 0.1, 0])\n{peaked}"
    job = tenant.sdk.jobs.wait(
        start(tenant, source, validation=tasks.rows(1, valid=True), max_steps=7, eval_interval=1)
    )
    kept = {c.step_number: c.fine_tuned_model_checkpoint for c in tenant.sdk.jobs.checkpoints(job)}
    assert list(kept) == [7, 4, 3, 2]
    best, last = (tenant.sdk.chat(kept[n], "hi", max_tokens=1, temperature=0, logprobs=True) for n in (2, 7))
    assert best.choices[0].logprobs != last.choices[0].logprobs
