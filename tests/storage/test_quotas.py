"""A tenant's storage is counted, held to its quota, and freed when things are deleted."""

import asyncio
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from tests.support import tasks
from tests.support.furnished import SHORT, STEP, upload_bundle
from tests.support.stored import store
from tests.support.storing import (
    KB,
    caller_of,
    delete_deployment,
    evaluate,
    refusal,
    row_counts,
    set_quota,
    upload,
    used,
)
from tunery.api import monitoring, storage_gate
from tunery.core.errors import ApiError
from tunery.operations import cleanup
from tunery.serving.traffic import totals
from tunery.storage import quotas
from tunery.storage.tables import ReservationRow
from tunery.trainer_jobs.jobs import deletion

FORM_START = b'--x\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nfine-tune\r\n--x\r\n'
FORM_START += b'Content-Disposition: form-data; name="file"; filename="rows.jsonl"\r\n\r\n'
FORM_END = b"\r\n--x--\r\n"


async def send_slowly(stage, client, size, started, finish, declared=True):
    """Upload a file whose last bytes wait for `finish`. `started` gets an entry once its first bytes are read."""

    async def body():
        yield FORM_START
        started.append(size)
        yield b"x" * size
        await finish.wait()
        yield FORM_END

    headers = {"Authorization": client.headers["Authorization"], "Content-Type": "multipart/form-data; boundary=x"}
    if declared:
        headers["Content-Length"] = str(len(FORM_START) + size + len(FORM_END))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(stage.app), base_url="http://test") as http:
        return await http.post("/v1/files", content=body(), headers=headers)


@pytest.mark.long_on("postgres")
def test_an_upload_past_the_quota_is_refused_with_advice_until_something_is_deleted(stage):
    client, other = stage.tenant(), stage.tenant()
    set_quota(stage, client, 250 * KB)
    first = upload(client, 200 * KB).json()["id"]
    message = refusal(upload(client, 100 * KB))
    assert "uses 200 kB of its storage quota of 250 kB" in message and "tunery files delete" in message
    assert upload(other, 300 * KB).is_success and used(client) == {"files": 200 * KB}
    client.delete(f"/v1/files/{first}").raise_for_status()
    assert upload(client, 100 * KB).is_success
    assert row_counts(stage, "storage_reservations") == [0]


@pytest.mark.long_on("postgres")
def test_uploads_in_flight_hold_their_room_and_one_with_none_is_never_read(stage):
    client = stage.tenant()
    set_quota(stage, client, 250 * KB)

    async def five_at_once():
        started, finish = [], asyncio.Event()
        sending = [asyncio.create_task(send_slowly(stage, client, 100 * KB, started, finish)) for _ in range(5)]
        for refused in itertools.islice(asyncio.as_completed(sending, timeout=60), 3):
            await refused
        finish.set()
        return started, await asyncio.gather(*sending)

    started, replies = asyncio.run(five_at_once())
    assert len(started) == 2 and sorted(reply.status_code for reply in replies) == [200, 200, 413, 413, 413]
    assert all("uploads in progress hold" in refusal(reply) for reply in replies if not reply.is_success)
    assert used(client) == {"files": 200 * KB}


def test_racing_reservations_never_share_room_and_a_dead_servers_expire(stage):
    client = stage.tenant()
    set_quota(stage, client, 250 * KB)
    tenant_id = caller_of(stage, client).tenant_id

    def reserve(_):
        with suppress(ApiError):
            return quotas.reserve(stage.platform, tenant_id, 100 * KB, adds_object=True)

    with ThreadPoolExecutor(8) as pool:
        first, second = filter(None, pool.map(reserve, range(8)))
    for reservation_id in (first, second):
        stage.change(ReservationRow, reservation_id, expires_at=time.time() - 1)
    quotas.renew(stage.platform, second)
    assert client.get("/v1/storage").json()["uploading_bytes"] == 100 * KB


@pytest.mark.services
@pytest.mark.long_on("postgres")
def test_a_body_of_undeclared_length_is_cut_off_at_the_quota_and_a_silent_one_gives_up_its_room(stage, monkeypatch):
    client = stage.tenant()
    set_quota(stage, client, 250 * KB)
    finished = asyncio.Event()
    finished.set()
    assert "250 kB" in refusal(asyncio.run(send_slowly(stage, client, 300 * KB, [], finished, declared=False)))
    assert asyncio.run(send_slowly(stage, client, 100 * KB, [], finished, declared=False)).is_success
    monkeypatch.setattr(storage_gate, "SILENCE_SECONDS", 0.01)
    assert asyncio.run(send_slowly(stage, client, 100 * KB, [], asyncio.Event())).status_code == 408
    assert used(client) == {"files": 100 * KB} and row_counts(stage, "storage_reservations") == [0]


@pytest.mark.services
@pytest.mark.long_on("postgres")
def test_a_tenant_at_its_cap_may_store_only_a_little_and_small_objects_are_limited_in_number(stage, monkeypatch):
    client = stage.tenant()
    monkeypatch.setattr(quotas, "QUOTA_AT_CAP_BYTES", 10 * KB)
    client.patch("/v1/billing", json={"monthly_cap_micros": 0}).raise_for_status()
    assert upload(client, 6 * KB).is_success
    error = upload(client, 6 * KB).json()["error"]
    assert error["code"] == "monthly_cap_reached" and "no more than 10 kB" in error["message"]
    client.patch("/v1/billing", json={"monthly_cap_micros": None}).raise_for_status()
    monkeypatch.setattr(quotas, "MIN_OBJECTS", 2)
    set_quota(stage, client, 100 * KB)
    assert upload(client, 6 * KB).is_success
    assert "allows 2 objects" in refusal(upload(client, 1))


@pytest.mark.long_on("postgres")
def test_at_the_quota_every_route_that_stores_refuses_and_reading_still_works(stage):
    client = stage.tenant()
    file_id = upload(client, KB).json()["id"]
    set_quota(stage, client, KB)
    posts = "files adapters graders/bundles fine_tuning/jobs fine_tuning/jobs/x/fork evaluations deployments trainers"
    posts += " trainers/x/steps preview/models preview/training-jobs traffic/datasets"
    routes = [("POST", path) for path in posts.split()] + [("PUT", "graders/x"), ("PUT", "fine_tuning/jobs/x/marks/x")]
    for method, path in routes:
        assert "is used up" in refusal(client.request(method, f"/v1/{path}", json={}))
    assert client.get(f"/v1/files/{file_id}/content").content == b"x" * KB
    assert "is used up" in client.get("/v1/storage").json()["blocked"]
    assert b"tunery_tenants_at_storage_quota 1.0" in monitoring.render_metrics(stage.platform)


@pytest.mark.services
def test_every_kind_is_counted_and_deleting_it_frees_the_space_and_leaves_the_statement(stage, monkeypatch):
    monkeypatch.setattr(deletion, "DELETE_BATCH_SIZE", 2)
    client = stage.tenant()
    job_id = stage.admit(stage.submit(client))
    job_path = f"/v1/fine_tuning/jobs/{job_id}"
    stage.report(job_id, 1, [("an answer " * KB, 1), ("another", 0), ("a third", 0)])
    rollout_id = client.get(f"{job_path}/rollouts?sort=highest").json()["data"][0]["id"]
    unmarked = used(client)["jobs"]
    for label in ("good", "bad"):
        client.put(f"{job_path}/marks/{rollout_id}", json={"label": label}).raise_for_status()
    assert 10 * KB < used(client)["jobs"] - unmarked < 20 * KB and unmarked > 10 * KB
    assert "tunery jobs cancel" in client.delete(job_path).json()["error"]["message"]
    stage.observe_seconds(job_id, 5)
    stage.finish(job_id)
    job = stage.job(job_id)
    stage.deploy(deployment := client.post("/v1/deployments", json={"model": job.fine_tuned_model}).json()["id"])
    evaluate(stage, client, job.training_file_id)
    client.put("/v1/graders/short", json={"grader": SHORT}).raise_for_status()
    upload_bundle(client).raise_for_status()
    store(stage, client, "a prompt")

    sizes = used(client)
    assert len(sizes) == 8 and sizes["evaluations"] > 20 * KB
    blobs = stage.platform.blobs
    in_blobs = sum(sizes[kind] for kind in ("files", "models", "deployments", "bundles"))
    assert in_blobs == sum(map(blobs.size, blobs.keys("tenants/")))
    assert deployment in client.delete(f"{job_path}?models=true").json()["error"]["message"]
    delete_deployment(stage, client, deployment)
    bills = ["/v1/usage?group_by=job", f"/v1/billing/statements/{time.strftime('%Y-%m', time.gmtime())}"]
    billed = [client.get(path).raise_for_status().json() for path in bills]

    paths = {"evaluations": "evaluations", "jobs": "fine_tuning/jobs", "models": "adapters"}
    paths |= {"graders": "graders", "bundles": "graders/bundles", "files": "files"}
    for kind, path in paths.items():
        items = client.get(f"/v1/storage/largest?kind={kind}").json()["data"]
        assert items[0]["bytes"] == sizes[kind]
        for item in items:
            client.delete(f"/v1/{path}/{item['id']}").raise_for_status()
        assert kind not in used(client)
        stage.reconcile()
    client.post("/v1/traffic/deletions", json={}).raise_for_status()
    stage.reconcile()
    assert used(client) == {} and blobs.keys("tenants/") == []
    tables = ["events", "rollouts", "rollout_groups", "marks", "evaluation_answers", "completions", "record_sizes"]
    assert not any(row_counts(stage, *tables))
    assert client.get(job_path).status_code == 404 and client.get("/v1/fine_tuning/jobs").json()["data"] == []
    assert [client.get(path).json() for path in bills] == billed and billed[0]["total_micros"]


@pytest.mark.services
@pytest.mark.long_on("postgres")
def test_a_running_job_pauses_at_the_quota_keeps_its_work_and_resumes_once_there_is_room(stage):
    client = stage.tenant()
    large = upload(client, 200 * KB).json()["id"]
    job_id = stage.admit(stage.submit(client))
    job_path = f"/v1/fine_tuning/jobs/{job_id}"
    set_quota(stage, client, 220 * KB)
    stage.report(job_id, 1, [("a" * 30 * KB, 1)])
    cleanup.run_chores(stage.platform, [quotas.refresh_active])
    stage.reconcile()
    stage.checkpoint(job_id, 1).raise_for_status()
    stage.pause(job_id)
    job = client.get(job_path).json()
    assert (job["status"], job["paused_for"], job["step"]) == ("paused", "storage", 1)
    events = json.dumps(client.get(f"{job_path}/events").json())
    assert "tunery files delete" in events and "paused because the storage quota is used up" in events
    refusal(client.post(f"{job_path}/resume"))
    client.delete(f"/v1/files/{large}").raise_for_status()
    with ThreadPoolExecutor(1) as pool:
        resuming = pool.submit(client.post, f"{job_path}/resume")
        while not resuming.done():
            stage.reconcile()
    assert resuming.result().is_success
    stage.reconcile()
    assert stage.workload(job_id).get("spec").json()["checkpoint_step"] == 1
    stage.finish(job_id)
    client.delete(f"{job_path}?models=true").raise_for_status()
    stage.reconcile()
    assert set(used(client)) == {"files"} and len(stage.platform.blobs.keys("tenants/")) == 1


@pytest.mark.services
@pytest.mark.long_on("postgres")
def test_a_running_evaluation_stops_at_the_quota_and_keeps_its_answers(stage):
    client = stage.tenant()
    set_quota(stage, client, 10 * KB)
    evaluation = evaluate(stage, client, upload(client, 10).json()["id"])
    quotas.refresh_active(stage.platform)
    stage.reconcile()
    assert client.get(f"/v1/evaluations/{evaluation}").json()["error"]["code"] == "storage_quota_reached"
    assert len(client.get(f"/v1/evaluations/{evaluation}/answers").json()["data"]) == 1


@pytest.mark.services
@pytest.mark.long_on("postgres")
def test_a_trainers_waiting_step_counts_until_it_has_run_and_its_job_goes_only_after_it(stage):
    client = stage.tenant()
    trainer = client.post("/v1/trainers", json={"name": "mine", "model": tasks.MODEL}).json()
    client.post(f"/v1/trainers/{trainer['id']}/steps", json={"groups": STEP["groups"] * 100}).raise_for_status()
    waiting = used(client)["jobs"]
    stage.checkpoint(stage.admit(trainer["job_id"]), 1).raise_for_status()
    assert used(client)["jobs"] < waiting - 5 * KB
    job_path = f"/v1/fine_tuning/jobs/{trainer['job_id']}"
    assert "tunery trainers delete" in client.delete(job_path).json()["error"]["message"]
    client.delete(f"/v1/trainers/{trainer['id']}").raise_for_status()
    stage.reconcile()
    client.delete(job_path).raise_for_status()
    stage.reconcile()
    assert set(used(client)) == {"models"} and row_counts(stage, "trainer_steps") == [0]


def test_traffic_stops_being_stored_at_the_quota_visibly_and_starts_again(stage):
    client = stage.tenant()
    client.patch("/v1/traffic/settings", json={"enabled": True}).raise_for_status()
    set_quota(stage, client, 25 * KB)
    settled = store(stage, client, "a" * 10 * KB, age=2 * totals.SETTLED_SECONDS)
    fresh = store(stage, client, "b" * 10 * KB)
    before = used(client)["traffic"]
    quotas.refresh_active(stage.platform)
    assert used(client)["traffic"] == before and row_counts(stage, "traffic_totals") == [1]
    assert "no room for 20" in refusal(client.post("/v1/traffic/datasets", json={"method": "reinforcement"}))
    client.patch(f"/v1/traffic/{settled}/feedback", json={"correction": "c" * 5 * KB}).raise_for_status()
    quotas.refresh_active(stage.platform)
    assert not caller_of(stage, client).stores_traffic
    assert "tunery traffic delete" in client.get("/v1/traffic/settings").json()["blocked"]
    refusal(client.patch(f"/v1/traffic/{fresh}/feedback", json={"correction": "more"}))
    client.patch(f"/v1/traffic/{fresh}/feedback", json={"score": 1}).raise_for_status()
    client.delete(f"/v1/traffic/{settled}").raise_for_status()
    quotas.refresh_active(stage.platform)
    assert caller_of(stage, client).stores_traffic and used(client)["traffic"] == before / 2
    assert client.get("/v1/traffic/settings").json()["blocked"] is None


@pytest.mark.services
@pytest.mark.long_on("postgres")
def test_a_bundle_counts_as_it_is_stored_and_is_kept_while_a_job_names_it(stage):
    client = stage.tenant()
    set_quota(stage, client, 100 * KB)
    assert "no room for 200" in refusal(upload_bundle(client, bytes(200 * KB)))  # its zip is under 1 kB
    assert stage.platform.blobs.keys("tenants/") == []
    bundle_id = upload_bundle(client).json()["id"]
    body = tasks.job_body(upload(client, 10).json()["id"])
    body["method"]["reinforcement"]["grader"] = {"type": "python", "name": "g", "bundle": bundle_id, "source": ""}
    job_id = client.post("/v1/fine_tuning/jobs", json=body).raise_for_status().json()["id"]
    assert job_id in client.delete(f"/v1/graders/bundles/{bundle_id}").json()["error"]["message"]
    assert stage.tenant().delete(f"/v1/graders/bundles/{bundle_id}").status_code == 404
