"""Checks the blobs that an earlier release stored without a hash, against what it did record of them."""

import zipfile
from typing import IO

from sqlmodel import Session, select

from tunery.core.blobs import BlobStore
from tunery.core.checked_blobs import place_of
from tunery.core.database import Database
from tunery.files.tables import FileRow
from tunery.schemas.models import ADAPTER_FILES
from tunery.serving.adapters.tables import AdapterRow
from tunery.serving.deployments.tables import DeploymentRow


def seems_whole(store: BlobStore, db: Database, key: str) -> bool:
    """Return whether a blob has its recorded size or, for a bundle, the checksums that its zip holds."""
    if place_of(key).kind == "bundles":
        with store.open(key) as content:
            return is_whole_zip(content)
    with db.read() as session:
        keys, size = _recorded_size(session, key)
    return not size or sum(map(store.size, keys)) == size


def is_whole_zip(content: IO[bytes]) -> bool:
    try:
        with zipfile.ZipFile(content) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError):
        return False


def _recorded_size(session: Session, key: str) -> tuple[list[str], int]:
    """Return the blobs whose sizes were recorded as one sum with this blob's, and that sum, or 0 if there is none."""
    tenant_id, kind, owner_id = place_of(key)
    folder, _, name = key.rpartition("/")
    if kind == "files" and (file := session.get(FileRow, owner_id)):
        return [key], file.size
    if kind == "deployments" and (deployment := session.get(DeploymentRow, owner_id)) and deployment.merge:
        return [deployment.weights_prefix + each for each in deployment.merge["files"]], deployment.size
    if name in ADAPTER_FILES:
        query = select(AdapterRow).filter_by(tenant_id=tenant_id, blob_prefix=f"{folder}/")
        if adapter := session.exec(query).first():
            return [adapter.blob_prefix + each for each in ADAPTER_FILES], adapter.size
    return [], 0
