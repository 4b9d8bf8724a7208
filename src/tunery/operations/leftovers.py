"""Removes what a server that was killed in the middle of a write has left behind."""

import logging
import shutil
import time
from contextlib import suppress
from pathlib import Path

from sqlmodel import col, select

from tunery.catalog import service as catalog
from tunery.core.platform import Platform
from tunery.core.tables import BlobRow
from tunery.files.tables import FileRow
from tunery.serving.adapters.tables import AdapterRow

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 3600.0
ABANDONED_SECONDS = 3600.0  # anything younger may be another server's work in progress


def remove_leftovers(platform: Platform) -> float:
    """Remove the leftovers of every kind, and return the seconds until the next round."""
    before = time.time() - ABANDONED_SECONDS
    for remove in (_remove_scratch_folders, _remove_ownerless_blobs, _discard_unfinished_uploads):
        try:
            remove(platform, before)
        except Exception:
            log.exception("%s failed and will be tried again", remove.__name__)
    return INTERVAL_SECONDS


def _discard_unfinished_uploads(platform: Platform, before: float) -> None:
    if not platform.settings.blob_url:  # the blobs are in the data folder, where no other server can be writing
        before = max(before, platform.started_at)
    platform.blobs.discard_unfinished(before)


def _remove_ownerless_blobs(platform: Platform, before: float) -> None:
    """Delete the files and imported adapters whose rows were never committed, or are marked as deleted.

    Jobs and deployments sweep their own blobs. Only blobs that this database recorded are deleted, so a server that is
    given the wrong database, or an old copy of the right one, cannot empty the store.
    """
    for kind, table in (("files", FileRow), ("adapters", AdapterRow)):
        has_owner = select(table.id).where(table.id == BlobRow.owner_id, col(table.deleted_at).is_(None)).exists()
        query = select(BlobRow.key).where(BlobRow.kind == kind, BlobRow.created_at < before, ~has_owner)
        with platform.db.read() as session:
            keys = session.exec(query).all()
        for key in keys:
            platform.blobs.delete(key)


def _remove_scratch_folders(platform: Platform, before: float) -> None:
    """Delete the half-made copies of base models, their trials' inputs, and the folders of the doctor's checks."""
    settings = platform.settings
    for folder in [*catalog.copies_folder(settings).glob("partial-*"), *settings.data_dir.glob("doctor-*")]:
        with suppress(FileNotFoundError):  # a folder that changes under us is in use
            if folder.is_dir() and _changed_at(folder) < before:
                shutil.rmtree(folder, ignore_errors=True)


def _changed_at(folder: Path) -> float:
    return max(path.lstat().st_mtime for path in [folder, *folder.rglob("*")])
