"""Lets the operator accept a blob's present content, for when the recorded hash is that of a damaged copy."""

import time

from sqlalchemy import delete
from sqlmodel import col, select

from tunery.core.blobs import BlobStore, content_hash
from tunery.core.checked_blobs import place_of
from tunery.core.database import Database
from tunery.core.errors import StartupError
from tunery.core.tables import BlobRow
from tunery.operations.unhashed_blobs import seems_whole


def accept(store: BlobStore, db: Database, key: str) -> None:
    """Replace a blob's recorded hash with that of what the bare `store` now holds, unless that is plainly damaged."""
    with db.read() as session:
        if not session.exec(select(BlobRow.key).where(BlobRow.key == key)).first():
            raise StartupError(f"No hash is recorded for {key}. Give the key as the server's log names it.")
    try:
        if not seems_whole(store, db, key):
            raise StartupError(f"{key} is not whole, or a file beside it is not. Copy its folder from another backup.")
        with store.open(key) as content:
            sha256 = content_hash(content)
        size = store.size(key)
    except FileNotFoundError:
        raise StartupError(f"{key} is missing, or a file beside it is. First copy its folder from a backup.") from None
    with db.write() as session:
        if session.exec(delete(BlobRow).where(col(BlobRow.key) == key)).rowcount:  # else it was deleted meanwhile
            session.add(BlobRow(key=key, sha256=sha256, size=size, stored_at=time.time(), **place_of(key)._asdict()))
