"""A server whose disk is really full: what it refuses, what still works, and how it recovers."""

import os
import re
import signal
import subprocess
import sys
import time

import httpx
import openai
import psutil
import psycopg
import pytest

from tests.support import postgres as postgres_server
from tests.support import tasks
from tests.support.server import Server, eventually
from tests.support.small_disk import MB, mounted
from tests.support.staged import Stage
from tests.support.storing import set_quota
from tunery.api.monitoring import render_metrics
from tunery.core.disk import Disk
from tunery.core.settings import Settings
from tunery.core.tables import AttemptRow
from tunery.operations import doctor
from tunery.operations.startup import open_platform
from tunery.operations.storage_watch import StorageWatch

pytestmark = pytest.mark.services

HELLO = {"model": tasks.MODEL, "messages": [{"role": "user", "content": "hi"}], "max_tokens": 4}


@pytest.fixture
def disk(tmp_path):
    with mounted(tmp_path / "disk") as small:
        yield small


@pytest.fixture
def stage(disk):
    """A stage on the small disk, where one crash would fail a job."""
    with open_platform(Settings(data_dir=disk.folder / "data", max_retries=0), "http://test") as platform:
        stage = Stage(platform)
        stage.watch = StorageWatch(stage.platform)
        stage.watch.look()
        yield stage


def upload(client, megabytes):
    return client.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": bytes(int(megabytes * MB))})


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


def health(server):
    return httpx.get(f"{server.url}/healthz?reachable=true").raise_for_status().json()["status"]


def test_a_server_refuses_what_it_cannot_store_or_bill_still_deletes_and_recovers(disk, tiny_entry):
    with Server(disk.folder / "data", tiny_entry) as server:
        tenant = server.tenant()
        files = [upload(tenant.http, 5).raise_for_status().json()["id"] for _ in range(2)]
        eventually(lambda: (server.folder / "tunery.db-reserve").exists())

        disk.fill(leaving=28 * MB)
        eventually(lambda: health(server) == "low_disk")
        assert refusal(upload(tenant.http, 0.01)) == (503, "disk_full")
        served = tenant.openai.chat.completions.create(**HELLO).usage.completion_tokens

        disk.fill()
        eventually(lambda: health(server) == "cannot_bill")
        for stream in (True, False):
            answer = tenant.http.post("/v1/chat/completions", json={**HELLO, "stream": stream})
            assert refusal(answer) == (503, "billing_unavailable")
        assert refusal(httpx.get(f"{server.url}/healthz")) == (503, "billing_unavailable")
        assert {"tunery_billing_up 0.0", "tunery_disk_low 1.0"} <= set(server.admin.get("/metrics").text.splitlines())
        failed = [check.name for check in doctor.run_quick_checks(Settings(data_dir=server.folder)) if not check.passed]
        assert {"Billing", "Disk"} <= set(failed)

        deleters = [(tenant.http, {}), (server.admin, {"Tunery-Tenant": tenant.id})]
        for file_id, (client, headers) in zip(files, deleters, strict=True):
            disk.fill()  # whatever filled the disk takes all the room that is made
            client.delete(f"/v1/files/{file_id}", headers=headers).raise_for_status()
            eventually(lambda: disk.free > 10 * MB)  # more than the reserve gave up

        disk.empty()
        eventually(lambda: health(server) == "ok")
        served += tenant.openai.chat.completions.create(**HELLO).usage.completion_tokens
        assert tenant.used("output_tokens") == served
        upload(tenant.http, 5).raise_for_status()


def test_an_upload_is_refused_if_it_would_leave_the_disk_low_even_when_its_length_is_unknown(stage, disk):
    client = stage.tenant()
    disk.fill(leaving=40 * MB)
    assert refusal(upload(client, 10)) == (503, "disk_full")
    start = b'--a\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    pieces = iter([start, bytes(10 * MB), b"\r\n--a--"])
    chunked = client.post("/v1/files", content=pieces, headers={"Content-Type": "multipart/form-data; boundary=a"})
    assert refusal(chunked) == (503, "disk_full")
    upload(client, 2).raise_for_status()


def test_one_tenant_cannot_fill_the_disk_within_its_default_quota(stage, disk):
    greedy = stage.tenant()
    assert [upload(greedy, 20).status_code for _ in range(3)] == [200, 200, 413]
    upload(stage.tenant(), 20).raise_for_status()
    chosen = stage.platform.settings.model_copy(update={"storage_quota": 10**12})
    assert Disk(chosen, None).default_quota() == 10**12


def test_a_tenant_sees_what_it_stores_on_a_full_disk_and_frees_its_quota_there(stage, disk):
    client = stage.tenant()
    file_id = upload(client, 1).json()["id"]
    set_quota(stage, client, 1000)
    disk.fill()
    assert "is used up" in client.get("/v1/storage").raise_for_status().json()["blocked"]
    client.delete(f"/v1/files/{file_id}").raise_for_status()
    disk.fill()
    storage = client.get("/v1/storage").raise_for_status().json()
    assert (storage["used_bytes"], storage["blocked"]) == (0, None)


def test_a_server_starts_on_a_disk_that_is_full_to_the_last_byte(disk):
    settings = Settings(data_dir=disk.folder / "data")
    with open_platform(settings, "") as platform:
        StorageWatch(platform).look()
    disk.fill()
    with open_platform(settings, "") as platform:
        StorageWatch(platform).look()
        assert "disk is full" in platform.db.write_fault


def test_training_is_held_up_while_the_disk_is_low(stage, disk):
    job = stage.admit(stage.submit(stage.tenant()))
    disk.fill(leaving=28 * MB)
    assert refusal(stage.workload(job).put("outputs/1/optimizer.safetensors", content="x")) == (503, "disk_full")
    assert refusal(stage.workload(job).post("events", json={"key": "a", "message": "b"})) == (503, "disk_full")
    disk.empty()
    stage.finish(job)
    assert stage.job(job).status == "succeeded"


@pytest.mark.parametrize("owner", ["job", "deployment"])
def test_an_output_that_waits_for_room_on_a_disk_that_is_not_low_is_reported(stage, disk, caplog, owner):
    client = stage.tenant()
    owner_id = stage.admit(stage.submit(client))
    output = "outputs/1/optimizer.safetensors"
    shown_at = f"/v1/fine_tuning/jobs/{owner_id}/events"
    if owner == "deployment":
        stage.finish(owner_id)
        owner_id = client.post("/v1/deployments", json={"model": stage.job(owner_id).fine_tuned_model}).json()["id"]
        stage.reconcile()
        output = "outputs/0/model.safetensors"
        shown_at = f"/v1/deployments/{owner_id}"

    def reported():
        (line,) = re.findall(r"^tunery_disk_needed_bytes (.+)", render_metrics(stage.platform).decode(), re.MULTILINE)
        return client.get("/healthz").json()["status"], float(line) / MB

    disk.fill(leaving=45 * MB)
    for _ in range(2):
        assert refusal(stage.workload(owner_id).put(output, content=bytes(10 * MB))) == (503, "disk_full")
    stage.watch.look()
    stage.reconcile()
    assert not stage.platform.disk.is_low and reported() == ("low_disk", 52)
    assert caplog.text.count(f"{owner_id} waits until 52 MB are free") == 1
    assert client.get(shown_at).text.count("room on the server's disk") == 1

    disk.empty()
    stage.workload(owner_id).put(output, content=bytes(10 * MB)).raise_for_status()
    assert reported() == ("ok", 0)


@pytest.mark.parametrize("ending", ["crash", "error"])
def test_a_job_that_fails_on_a_full_disk_is_not_billed_and_waits_for_room(stage, disk, ending):
    client = stage.tenant()
    job = stage.admit(stage.submit(client))
    stage.observe_seconds(job, 100)
    disk.fill()
    stage.watch.look()
    if ending == "crash":
        stage.crash(job)
    else:
        error = {"code": "grader_failed", "message": "No space left on device"}
        stage.workload(job).post("result", json={"error": error}).raise_for_status()
        stage.reconcile()
    stage.reconcile()
    row = stage.job(job)
    assert (row.status, row.failures, row.waiting_for) == ("running", 0, "room on the server's disk")
    assert (stage.workloads_but_pools(), client.get("/v1/usage").json()["total_micros"]) == (set(), 0)

    stage.change(AttemptRow, stage.attempt(job).id, created_at=1, pending_at=stage.attempt(job).pending_at - 3600)
    disk.empty()
    stage.watch.look()
    stage.reconcile()
    assert stage.workloads_but_pools() == {stage.attempt(job).id}
    stage.crash(job)  # with room, a crash is the job's own
    assert stage.job(job).status == "failed"


def test_a_workload_whose_own_files_fill_the_disk_is_not_retried_for_ever(stage, disk, monkeypatch):
    job = stage.admit(stage.submit(stage.tenant()))
    disk.fill()
    stage.watch.look()
    monkeypatch.setattr(stage.compute, "stop", lambda _: disk.empty())
    stage.crash(job)
    assert "the server's disk has too little room" in stage.job(job).error["message"]


def test_a_deployment_is_not_billed_while_its_requests_are_refused(stage, disk):
    client = stage.tenant()
    job = stage.admit(stage.submit(client))
    stage.finish(job)
    body = {"model": stage.job(job).fine_tuned_model}
    deployment = client.post("/v1/deployments", json=body).raise_for_status().json()["id"]
    stage.deploy(deployment)
    pool = f"dedicated:{deployment}"

    def billed_for_a_heartbeat():
        stage.watch.look()
        before = stage.attempt(pool).observed_seconds
        for _ in range(2):
            stage.workload(pool).post("heartbeat", json={"progress": 1}).raise_for_status()
        return stage.attempt(pool).observed_seconds > before

    disk.fill()
    assert not billed_for_a_heartbeat()
    disk.empty()
    assert billed_for_a_heartbeat()


@pytest.mark.long
def test_a_real_job_outlives_a_full_disk(disk, tiny_entry):
    with Server(disk.folder / "data", tiny_entry, max_retries=0, checkpoint_seconds=0) as server:
        tenant = server.tenant()
        job = tasks.start(tenant, max_steps=60)
        eventually(lambda: tenant.sdk.jobs.get(job.id).step >= 2)
        for _ in range(2):
            disk.fill()
            eventually(lambda: health(server) == "cannot_bill")
            time.sleep(4)  # for the workload to run into it
        assert not tenant.sdk.jobs.get(job.id).finished
        disk.empty()
        assert tenant.sdk.jobs.wait(job, timeout=120).status == "succeeded"


@pytest.mark.long
def test_sigterm_ends_a_server_whose_database_hangs_and_its_log_bills_what_was_served(tmp_path, tiny_entry, capfd):
    with postgres_server.server(durable=False) as postgres:
        url = postgres.new_database()
        with Server(tmp_path / "data", tiny_entry, database_url=url, drain_seconds=1) as server:
            tenant = server.tenant()
            stock = tenant.openai.with_options(max_retries=0)
            served = stock.chat.completions.create(**HELLO).usage.completion_tokens
            with psycopg.connect(url) as holder:
                holder.execute("LOCK TABLE ledger")
                served += stock.chat.completions.create(**HELLO).usage.completion_tokens
                with pytest.raises(openai.InternalServerError, match="cannot record usage"):
                    stock.chat.completions.create(**HELLO)
                postmaster = psutil.Process(int((postgres.folder / "postmaster.pid").read_text().split()[0]))
                postmaster.suspend()  # first, so that it neither starts nor reaps a child after they are listed
                frozen = [postmaster, *postmaster.children()]
                try:
                    for process in frozen:
                        process.send_signal(signal.SIGSTOP)
                    server.stop()
                finally:
                    for process in reversed(frozen):
                        process.send_signal(signal.SIGCONT)
            (tmp_path / "log").write_text(capfd.readouterr().err)
            command = [sys.executable, "-m", "tunery", "bill-log", tmp_path / "log"]
            said = subprocess.check_output(command, env={**os.environ, "TUNERY_DATABASE_URL": url}, text=True)
            assert "names 2 charge(s). 2 were billed" in said
            server.start()
            assert tenant.used("output_tokens") == served
