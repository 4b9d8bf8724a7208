"""A missing or damaged blob is named on every way out, stops no backup, and what a kill leaves behind is removed."""

import errno
import io
import os
import signal
import sqlite3
import subprocess
import sys
import time
import zipfile
from contextlib import closing

import httpx
import pytest
from sqlmodel import select
from typer.testing import CliRunner

from tests.support import tasks
from tests.support.damage import forget_hashes, harm, key_of
from tests.support.server import Server, eventually
from tunery import APIError
from tunery.accounts.tables import TenantRow
from tunery.catalog import service as catalog
from tunery.cli import main
from tunery.core.blobs import FolderBlobStore
from tunery.core.checked_blobs import CHECK_FIRST_BYTES, is_whole
from tunery.core.settings import Settings
from tunery.core.tables import BlobRow
from tunery.operations import backup, leftovers
from tunery.operations.late_hashes import PAUSE_SECONDS, LateHashes
from tunery.operations.startup import open_blobs, open_platform
from tunery.sdk.errors import TuneryError


def upload_bundle(client):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(zipfile.ZipInfo("grader.py"), "def grade(sample, item): return 1")
    return client.post("/v1/graders/bundles", files={"file": content.getvalue()}).raise_for_status().json()["id"]


def assert_named(reply, name, fault):
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], reply.headers["x-should-retry"]) == (409, "data_damaged", "false")
    assert f"{name} is {fault}" in error["message"]


@pytest.mark.services
@pytest.mark.parametrize(
    ("database_url", "hashed", "how"),
    [("sqlite", True, "zeroed"), ("postgres", False, "truncated")],
    indirect=["database_url"],
)
def test_every_download_and_a_backup_name_what_is_damaged(stage, tmp_path, hashed, how):
    client = stage.tenant()
    stage.finish(job_id := stage.admit(stage.submit(client)))
    job = stage.job(job_id)
    stage.deploy(deployment := client.post("/v1/deployments", json={"model": job.fine_tuned_model}).json()["id"])
    adapter = client.get("/v1/adapters").json()["data"][0]["id"]
    bundle = key_of(stage.platform, upload_bundle(client))
    downloads = {
        f"/v1/files/{job.training_file_id}/content": job.training_file_id,
        f"/v1/adapters/{adapter}/content": f"the checkpoint at step 10 of {job_id}",
        f"/v1/deployments/{deployment}/content": f"the merged weights of {deployment}",
    }
    if not hashed:
        forget_hashes(stage.platform)
    assert {client.get(path).status_code for path in downloads} == {200} and is_whole(stage.platform.blobs, bundle)
    assert not backup.back_up(stage.platform.settings, tmp_path / "whole").faults

    keys = [key_of(stage.platform, part) for part in ("/files/", "adapter_model", "/deployments/")]
    for key in keys:
        harm(stage.platform, key, how)
    harm(stage.platform, bundle, "truncated")
    for path, name in downloads.items():
        assert_named(client.get(path), name, "damaged")
    assert_named(client.get(f"/v1/files/{job.training_file_id}/preview"), job.training_file_id, "damaged")
    assert not is_whole(stage.platform.blobs, bundle)
    faults = backup.back_up(stage.platform.settings, tmp_path / "harmed").faults
    assert {fault.key for fault in faults if "adapter_config" not in fault.key} == {*keys, bundle}

    upload_bundle(client)
    assert is_whole(stage.platform.blobs, bundle)


@pytest.mark.services
def test_a_large_damaged_file_is_broken_off_and_fails_its_job_on_the_first_try(server, tenant):
    content = b"x" * (CHECK_FIRST_BYTES + 1)
    downloaded, trained_on = (
        tenant.http.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": content}).json()["id"]
        for _ in range(2)
    )
    for path in (server.folder / "blobs/tenants" / tenant.id).glob("files/*/content"):
        with path.open("r+b") as file:
            file.write(bytes(8))
    with pytest.raises(httpx.RemoteProtocolError):
        tenant.http.get(f"/v1/files/{downloaded}/content")
    with pytest.raises(APIError, match=f"{downloaded} is damaged"):
        tenant.sdk.files.content(downloaded)

    job_id = tenant.http.post("/v1/fine_tuning/jobs", json=tasks.job_body(trained_on)).raise_for_status().json()["id"]
    error = eventually(lambda: tenant.sdk.jobs.get(job_id).error)
    assert error.code == "data_damaged" and f"{trained_on} is damaged" in error.message
    assert not [event for event in tenant.sdk.jobs.events(job_id) if "start again" in event.message]
    for file_id in (downloaded, trained_on):
        tenant.sdk.files.delete(file_id)


def test_a_job_whose_checkpoint_is_lost_fails_at_once_with_that_cause_and_unbilled(stage):
    client = stage.tenant()
    job_id = stage.admit(stage.submit(client))
    stage.checkpoint(job_id, 2).raise_for_status()
    stage.crash(job_id)
    stage.observe_seconds(job_id, 50)
    harm(stage.platform, key_of(stage.platform, "optimizer"), "removed")
    name = f"the checkpoint at step 2 of {job_id}"
    assert_named(stage.workload(job_id).get("inputs/checkpoint/optimizer.safetensors"), name, "missing")
    starts = len(stage.compute.starts)
    stage.crash(job_id)
    job = client.get(f"/v1/fine_tuning/jobs/{job_id}").json()
    assert (job["status"], job["error"]["code"], len(stage.compute.starts)) == ("failed", "data_damaged", starts)
    assert name in job["error"]["message"]
    assert not [line for line in client.get("/v1/usage").json()["data"] if "seconds" in line["meter"]]


def test_a_backup_saves_the_rest_says_whose_blob_is_lost_fails_and_can_be_restored(stage, tmp_path, monkeypatch):
    job_id = stage.admit(stage.submit(stage.tenant()))
    stage.checkpoint(job_id, 2).raise_for_status()
    lost = key_of(stage.platform, "optimizer")
    harm(stage.platform, lost, "removed")
    settings = stage.platform.settings
    (settings.data_dir / "blobs" / lost).with_name("tmp1.partial").write_text("half")
    monkeypatch.setenv("TUNERY_DATABASE_URL", settings.database_url)
    result = CliRunner().invoke(main.app, ["backup", str(tmp_path / "backup"), "--data-dir", str(settings.data_dir)])
    whose = f"missing: the checkpoint at step 2 of {job_id}, of the tenant acme ({stage.job(job_id).tenant_id})"
    assert isinstance(result.exception, TuneryError) and whose in str(result.exception)
    assert not list((tmp_path / "backup").rglob("*.partial"))

    monkeypatch.delenv("TUNERY_DATABASE_URL")
    target = Settings(data_dir=tmp_path / "new")
    assert [fault.key for fault in backup.restore(target, tmp_path / "backup").faults] == [lost]
    with open_platform(target, "") as restored:
        keys = restored.blobs.keys("tenants/")
        assert keys == stage.platform.blobs.keys("tenants/") and len(keys) == 3
        assert all(is_whole(restored.blobs, key) for key in keys)


@pytest.mark.services
def test_a_checkpoint_that_comes_and_goes_during_a_backup_is_no_fault(stage, tmp_path, monkeypatch):
    job_id = stage.admit(stage.submit(stage.tenant()))
    dump = backup._dump

    def dump_between_checkpoints(db, folder):
        monkeypatch.setattr(backup, "_dump", dump)
        stage.checkpoint(job_id, 1).raise_for_status()
        dumped = dump(db, folder)
        stage.checkpoint(job_id, 2).raise_for_status()
        stage.reconcile()
        return dumped

    monkeypatch.setattr(backup, "_dump", dump_between_checkpoints)
    assert not backup.back_up(stage.platform.settings, tmp_path / "backup").faults
    assert list((tmp_path / "backup").rglob("2/optimizer.safetensors"))


@pytest.mark.services
@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_backup_lists_a_blob_that_it_cannot_read_and_a_lost_bundle_with_no_hash(stage, tmp_path, monkeypatch):
    platform = stage.platform
    lost = key_of(platform, upload_bundle(stage.tenant()))
    forget_hashes(platform)
    harm(platform, lost, "removed")
    unreadable = "tenants/tenant-1/bundles/bundle-1/content"
    open_blobs(platform.settings).put(unreadable, io.BytesIO(b"x"))

    def fail(store, key):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(FolderBlobStore, "open", fail)
    faults = backup.back_up(platform.settings, tmp_path / "backup").faults
    assert {fault.key: fault.fault for fault in faults} == {lost: "missing", unreadable: "unreadable"}


@pytest.mark.services
@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_manifest_is_utf8_whatever_the_locale(stage, tmp_path):
    stage.change(TenantRow, stage.job(stage.submit(stage.tenant())).tenant_id, name="Café")
    harm(stage.platform, key_of(stage.platform, "/files/"), "removed")
    settings = stage.platform.settings
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "TUNERY_DATABASE_URL": settings.database_url}
    command = [sys.executable, "-m", "tunery", "backup", tmp_path / "backup", "--data-dir", settings.data_dir]
    subprocess.run(command, env=os.environ | ascii_locale, capture_output=True, check=False)
    (fault,) = backup.Manifest.model_validate_json((tmp_path / "backup" / backup.MANIFEST).read_bytes()).faults
    assert "Café" in fault.tenant


def test_a_blob_that_was_hashed_damaged_is_served_once_the_operator_accepts_a_good_copy(stage, monkeypatch):
    platform = stage.platform
    client = stage.tenant()
    download = f"/v1/files/{stage.job(stage.submit(client)).training_file_id}/content"
    forget_hashes(platform)
    good = harm(platform, key := key_of(platform, "/files/"), "zeroed")
    LateHashes(platform).step()
    monkeypatch.setenv("TUNERY_DATABASE_URL", platform.settings.database_url)

    def accept(key):
        return CliRunner().invoke(main.app, ["accept-blob", key, "--data-dir", str(platform.settings.data_dir)])

    harm(platform, key, "truncated")
    assert "is not whole" in str(accept(key).exception)
    for wrong in (f"blobs/{key}", f"/{key}", key.removesuffix("/content")):
        assert "No hash is recorded" in str(accept(wrong).exception)
    harm(platform, key, "removed")
    assert "is missing" in str(accept(key).exception)
    open_blobs(platform.settings).put(key, io.BytesIO(good))
    assert client.get(download).status_code == 409
    assert accept(key).exit_code == 0 and client.get(download).content == good
    harm(platform, key, "zeroed")
    assert client.get(download).status_code == 409


def test_what_a_kill_left_is_removed_once_it_is_old_and_nothing_else_is(stage, monkeypatch):
    platform = stage.platform
    data = platform.settings.data_dir
    client = stage.tenant()
    stage.submit(client)
    upload_bundle(client)
    unrecorded = "tenants/tenant-1/files/file-of-a-newer-database/content"
    open_blobs(platform.settings).put(unrecorded, io.BytesIO(b"x"))
    kept = platform.blobs.keys("tenants/")
    for key in ("tenants/tenant-1/files/file-1/content", "tenants/tenant-1/adapters/adapter-1/adapter_config.json"):
        platform.blobs.put(key, io.BytesIO(b"no row was committed"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(FolderBlobStore, "put", lambda *_: 1 / 0)
        platform.blobs.put("tenants/tenant-1/bundles/bundle-1/content", io.BytesIO(b"never arrived"))
    halves = [
        data / "blobs/tenants/tenant-1/files/file-2/tmp1.partial",
        catalog.copies_folder(platform.settings) / "partial-1/model.safetensors",
    ]
    for path in halves:
        path.parent.mkdir(parents=True)
        path.write_text("half")
        os.utime(path.parent, (time.time() - 2 * leftovers.ABANDONED_SECONDS,) * 2)

    leftovers.remove_leftovers(platform)
    assert all(path.exists() for path in halves) and len(platform.blobs.keys("tenants/")) == len(kept) + 2
    monkeypatch.setattr(leftovers, "ABANDONED_SECONDS", -1)
    leftovers.remove_leftovers(platform)
    assert not any(path.parent.exists() for path in halves) and platform.blobs.keys("tenants/") == kept
    with platform.db.read() as session:
        assert set(session.exec(select(BlobRow.key))) == set(kept) - {unrecorded}


@pytest.mark.services
def test_an_earlier_releases_blobs_get_hashes_unless_they_are_already_short(stage):
    platform = stage.platform
    client = stage.tenant()
    stage.finish(job_id := stage.admit(stage.submit(client)))
    stage.deploy(client.post("/v1/deployments", json={"model": stage.job(job_id).fine_tuned_model}).json()["id"])
    upload_bundle(client)
    forget_hashes(platform)
    harm(platform, short := key_of(platform, "/files/"), "truncated")
    open_blobs(platform.settings).put(unknown := "tenants/tenant-1/files/file-1/content", io.BytesIO(b"x"))
    hashes = LateHashes(platform)
    while hashes.step() == PAUSE_SECONDS:
        pass
    with platform.db.read() as session:
        assert set(session.exec(select(BlobRow.key))) == set(platform.blobs.keys("tenants/")) - {short, unknown}
    for key in (key_of(platform, "adapter_model"), key_of(platform, "/deployments/")):
        assert is_whole(platform.blobs, key)
        harm(platform, key, "zeroed")
        assert not is_whole(platform.blobs, key)


@pytest.mark.services
def test_a_restarted_server_removes_a_cut_off_upload_and_hashes_an_earlier_releases_file(tmp_path):
    with Server(tmp_path / "data") as server:
        file_id = server.tenant().sdk.files.upload(tasks.rows(1)).id
        server.stop(signal.SIGKILL)
        (content,) = (server.folder / "blobs").rglob("content")
        half = content.parent.with_name("file-cut-off") / "tmp1.partial"
        half.parent.mkdir()
        half.write_text("half")
        with closing(sqlite3.connect(server.folder / "tunery.db", isolation_level=None)) as database:
            database.execute("DELETE FROM blobs")
            server.start()
            eventually(lambda: not half.parent.exists())
            assert eventually(lambda: database.execute("SELECT owner_id FROM blobs").fetchall()) == [(file_id,)]
