"""Damages blobs behind a platform's back, as a failing disk or a careless operator would."""

import io

from sqlalchemy import delete

from tunery.core.tables import BlobRow
from tunery.operations.startup import open_blobs

# What each kind of harm makes of a blob's bytes, and what the server must call it.
HARMS = {
    "zeroed": (lambda content: content[:-1] + bytes(1), "damaged"),
    "truncated": (lambda content: content[:-1], "damaged"),
    "removed": (None, "missing"),
}


def key_of(platform, *parts):
    (key,) = [key for key in platform.blobs.keys("tenants/") if all(part in key for part in parts)]
    return key


def harm(platform, key, how):
    """Harm a blob, and return its former content."""
    store = open_blobs(platform.settings)
    with store.open(key) as blob:
        content = blob.read()
    change, _ = HARMS[how]
    if change:
        store.put(key, io.BytesIO(change(content)))
    else:
        store.delete(key)
    return content


def forget_hashes(platform):
    """Leave the blobs as the release before hashes stored them."""
    with platform.db.write() as session:
        session.exec(delete(BlobRow))
