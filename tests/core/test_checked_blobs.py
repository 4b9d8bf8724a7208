"""The platform's blob store never hands out the whole of a blob that has changed, in a folder or on S3."""

import io
import time

import pytest
from prometheus_client import REGISTRY

from tests.support.damage import HARMS, harm
from tunery.core import checked_blobs
from tunery.core.blobs import chunks
from tunery.core.checked_blobs import DamagedBlobError
from tunery.core.settings import Settings
from tunery.operations.startup import open_blobs, open_platform

KEY = "tenants/tenant-1/files/file-1/content"
CONTENT = b"0123456789"


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.services)])
def platform(request, tmp_path, database_url):
    blob_url = request.getfixturevalue("s3").new_url() if request.param == "s3" else None
    with open_platform(
        Settings(data_dir=tmp_path / "data", database_url=database_url, blob_url=blob_url), ""
    ) as opened:
        opened.blobs.put(KEY, io.BytesIO(CONTENT))
        yield opened


def counted(fault):
    return REGISTRY.get_sample_value("tunery_damaged_blobs_total", {"fault": fault}) or 0


def test_a_harmed_blob_is_refused_logged_and_counted_until_it_is_put_back(platform, caplog):
    for how, (_, fault) in HARMS.items():
        before = counted(fault)
        caplog.clear()
        harm(platform, KEY, how)
        with pytest.raises(DamagedBlobError, match=f"copy of file-1 is {fault}. Upload the file again"):
            platform.blobs.open(KEY)
        assert counted(fault) == before + 1 and f"{KEY} is {fault}" in caplog.text
        open_blobs(platform.settings).put(KEY, io.BytesIO(CONTENT))
        assert b"".join(chunks(platform.blobs.open(KEY))) == CONTENT


def test_a_large_damaged_blob_never_reaches_its_end_and_the_retry_is_told_why(platform, monkeypatch):
    monkeypatch.setattr(checked_blobs, "CHECK_FIRST_BYTES", 4)
    harm(platform, KEY, "zeroed")
    with platform.blobs.open(KEY) as reading, platform.blobs.open(KEY) as seeking:
        assert reading.read(5) == CONTENT[:5]
        with pytest.raises(DamagedBlobError):
            reading.read(5)
        with pytest.raises(DamagedBlobError):
            seeking.seek(1)
    with pytest.raises(DamagedBlobError):
        platform.blobs.open(KEY)
    open_blobs(platform.settings).put(KEY, io.BytesIO(CONTENT))
    monkeypatch.setattr(checked_blobs, "REFUSE_SECONDS", 0)
    with platform.blobs.open(KEY) as blob:
        assert (blob.read(2), blob.seek(-3, io.SEEK_END), blob.read(), blob.read(1)) == (b"01", 7, b"789", b"")


def test_either_of_two_writes_to_one_key_may_win(platform):
    platform.blobs.put(KEY, io.BytesIO(b"another"))
    open_blobs(platform.settings).put(KEY, io.BytesIO(CONTENT))
    assert b"".join(chunks(platform.blobs.open(KEY))) == CONTENT


@pytest.mark.services
def test_an_abandoned_multipart_upload_is_aborted_and_another_programs_is_not(s3, tmp_path):
    url = s3.new_url()
    prefix = url.rpartition("/")[2]
    store = open_blobs(Settings(data_dir=tmp_path, blob_url=url))
    keys = [f"{prefix}/other/x", f"{prefix}/{KEY}"]
    for key in keys:
        upload_id = s3.client.create_multipart_upload(Bucket="tunery", Key=key)["UploadId"]
        s3.client.upload_part(Bucket="tunery", Key=key, UploadId=upload_id, PartNumber=1, Body=CONTENT)

    def unfinished():
        uploads = s3.client.list_multipart_uploads(Bucket="tunery", Prefix=prefix)["Uploads"]
        return sorted(upload["Key"] for upload in uploads)

    store.discard_unfinished(time.time() - 60)
    assert unfinished() == keys
    store.discard_unfinished(time.time() + 60)
    assert unfinished() == keys[:1]
