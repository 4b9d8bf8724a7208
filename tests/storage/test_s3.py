"""Quotas, deletion, damaged blobs and backups, on PostgreSQL and a real S3 server."""

import io

import pytest

from tests.support.damage import HARMS, harm, key_of
from tests.support.furnished import upload_bundle
from tests.support.staged import Stage
from tests.support.storing import KB, refusal, set_quota, upload, used
from tunery.core.settings import Settings
from tunery.operations import backup, leftovers
from tunery.operations.startup import open_platform
from tunery.storage import expiry

pytestmark = [pytest.mark.services, pytest.mark.parametrize("database_url", ["postgres"], indirect=True)]


@pytest.fixture
def stage(tmp_path, database_url, s3):
    settings = Settings(data_dir=tmp_path / "data", database_url=database_url, blob_url=s3.new_url())
    with open_platform(settings, "http://test") as platform:
        yield Stage(platform)


def test_what_counts_is_what_the_bucket_holds_and_deleting_it_empties_the_bucket(stage, monkeypatch):
    blobs = stage.platform.blobs
    client = stage.tenant()
    stage.finish(job_id := stage.admit(stage.submit(client)))
    bundle_id = upload_bundle(client).json()["id"]
    set_quota(stage, client, sum(used(client).values()) + 150 * KB)
    upload(client, 100 * KB).raise_for_status()
    refusal(upload(client, 100 * KB))
    expiry.expire(stage.platform)
    sizes = used(client)
    assert sizes["files"] + sizes["models"] + sizes["bundles"] == sum(map(blobs.size, blobs.keys("tenants/")))

    client.delete(f"/v1/fine_tuning/jobs/{job_id}?models=true").raise_for_status()
    client.delete(f"/v1/graders/bundles/{bundle_id}").raise_for_status()
    for file in client.get("/v1/files").json()["data"]:
        client.delete(f"/v1/files/{file['id']}").raise_for_status()
    assert used(client) == {}
    blobs.put("tenants/tenant-1/files/file-1/content", io.BytesIO(b"no row was committed"))
    stage.reconcile()
    monkeypatch.setattr(leftovers, "ABANDONED_SECONDS", -1)
    leftovers.remove_leftovers(stage.platform)
    assert blobs.keys("tenants/") == []


def test_damaged_objects_are_refused_named_by_a_backup_and_can_be_deleted(stage, tmp_path):
    client = stage.tenant()
    whole = upload(client, KB).json()["id"]
    faults = {}
    for how, (_, fault) in HARMS.items():
        file_id = upload(client, KB).json()["id"]
        harm(stage.platform, key := key_of(stage.platform, file_id), how)
        faults[key] = fault
        reply = client.get(f"/v1/files/{file_id}/content")
        assert reply.status_code == 409 and f"{file_id} is {fault}" in reply.text
    manifest = backup.back_up(stage.platform.settings, tmp_path / "backup")
    assert {fault.key: fault.fault for fault in manifest.faults} == faults
    assert (tmp_path / "backup/blobs" / key_of(stage.platform, whole)).read_bytes() == b"x" * KB

    for key in faults:
        client.delete(f"/v1/files/{key.split('/')[3]}").raise_for_status()
    stage.reconcile()
    assert used(client) == {"files": KB}
    assert not backup.back_up(stage.platform.settings, tmp_path / "mended").faults
