"""What every blob store must do."""

import io
import random

import pytest

from tunery.core.blobs import FolderBlobStore, chunks
from tunery.core.s3_blobs import PART_BYTES, S3BlobStore


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.services)])
def store(request, tmp_path):
    return (
        FolderBlobStore(tmp_path) if request.param == "folder" else S3BlobStore(request.getfixturevalue("s3").new_url())
    )


def test_round_trip_and_replace(store):
    for content in (b"old", bytes(3_000_000)):
        store.put("a/b", io.BytesIO(content))
        assert (b"".join(chunks(store.open("a/b"))), store.size("a/b")) == (content, len(content))


def test_a_prefix_lists_only_its_own_keys(store):
    for key in ("a/1/x", "a/1/y/z", "a/10/x"):
        store.put(key, io.BytesIO())
    assert (store.keys("a/1/"), store.keys("b/")) == (["a/1/x", "a/1/y/z"], [])


def test_deleting_twice_is_harmless(store):
    store.put("a/b", io.BytesIO(b"x"))
    store.delete("a/b")
    store.delete("a/b")
    with pytest.raises(FileNotFoundError):
        store.open("a/b")


def test_a_put_that_fails_leaves_the_old_content(store):
    class Broken(io.RawIOBase):
        def read(self, size=-1):
            raise ConnectionError

    store.put("a/b", io.BytesIO(b"old"))
    with pytest.raises(ConnectionError):
        store.put("a/b", Broken())
    assert (store.keys("a/"), b"".join(chunks(store.open("a/b")))) == (["a/b"], b"old")


def test_a_large_blob_is_read_as_a_file_is_and_its_source_stays_open(store):
    content = random.Random(0).randbytes(2 * PART_BYTES + 5)
    store.put("big", source := io.BytesIO(content))
    with store.open("big") as blob:
        assert blob.read(3_000_000) == content[:3_000_000]
        assert (blob.seek(-7, io.SEEK_END), blob.read(99), blob.read(1)) == (len(content) - 7, content[-7:], b"")
        assert (blob.seek(0), blob.read() == content, source.closed) == (0, True, False)


def test_a_listing_goes_past_a_thousand_keys(store):
    keys = [f"many/{number:04}" for number in range(1002)]
    for key in keys:
        store.put(key, io.BytesIO())
    assert store.keys("many/") == keys


@pytest.mark.services
def test_s3_takes_a_large_blob_in_parts_with_no_checksum_that_other_stores_refuse(s3):
    store, sent = S3BlobStore(s3.new_url()), []
    store._s3.meta.events.register("before-send.s3.*", lambda request, **_: sent.append(request))
    store.put("big", io.BytesIO(bytes(2 * PART_BYTES + 5)))
    assert sum("partNumber" in request.url for request in sent) == 3
    assert not [name for request in sent for name in request.headers if "checksum" in name.lower()]
