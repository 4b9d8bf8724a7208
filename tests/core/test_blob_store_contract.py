"""What every blob store must do."""

import io

import pytest

from tunery.core.blobs import FolderBlobStore, chunks


@pytest.fixture(params=["folder"])
def store(tmp_path):
    return FolderBlobStore(tmp_path)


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
