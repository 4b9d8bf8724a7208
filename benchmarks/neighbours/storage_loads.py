"""Loads on storage: a tenant uploads without pause, and pays no heed to its quota or to the refusals."""

import threading
from contextlib import contextmanager

from benchmarks.neighbours.scene import Load, without_pause

FILE_BYTES = 20 * 10**6
QUOTA_BYTES = 2 * 10**9  # small enough to be reached while the calls are timed
UPLOADS_AT_ONCE = 8


def upload(tenant, size):
    return tenant.http.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": bytes(size)})


@contextmanager
def past_the_quota(scene):
    """Upload until the quota is used up, and go on. The load does not end before an upload has been refused."""
    scene.server.operator.tenants.update(scene.noisy.id, storage_quota_bytes=QUOTA_BYTES)
    refused = threading.Event()

    def call():
        reply = upload(scene.noisy, FILE_BYTES)
        assert reply.status_code in (200, 413, 429), reply.text
        if reply.status_code == 413:
            refused.set()

    with without_pause(call, UPLOADS_AT_ONCE):
        yield
        assert refused.wait(120), "the quota was never reached"
    blobs = (scene.server.folder / "blobs/tenants" / scene.noisy.id).rglob("content")
    assert QUOTA_BYTES - 2 * FILE_BYTES <= sum(path.stat().st_size for path in blobs) <= QUOTA_BYTES
    for file in scene.noisy.sdk.files.list():
        scene.noisy.sdk.files.delete(file.id)


def uploads_and_deletions(scene):
    """Delete each file at once, so that the quota never stops the writing."""

    def call():
        reply = upload(scene.noisy, FILE_BYTES)
        assert reply.status_code in (200, 413, 429), reply.text
        if reply.is_success:
            scene.noisy.http.delete(f"/v1/files/{reply.json()['id']}")

    return without_pause(call, UPLOADS_AT_ONCE)


def upload_and_delete(scene):
    scene.quiet.sdk.files.delete(upload(scene.quiet, 100_000).raise_for_status().json()["id"])


PROBES = {"Upload and delete a file": upload_and_delete}
LOADS = [
    Load("Uploads up to and past the quota", past_the_quota, PROBES),
    Load("Uploads and deletions", uploads_and_deletions, PROBES),
]
