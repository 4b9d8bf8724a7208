"""Records the hashes of the blobs that an earlier release stored without one, so that later damage is found."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from sqlmodel import Session, col, select

from tunery.core.blobs import content_hash
from tunery.core.checked_blobs import DamagedBlobError, place_of
from tunery.core.platform import Platform
from tunery.core.record_sizes import RecordSizeRow
from tunery.core.settings import HOUR
from tunery.core.tables import BlobRow
from tunery.files.tables import FileRow
from tunery.grading.saved import bundles
from tunery.schemas.models import ADAPTER_FILES
from tunery.serving.adapters.tables import AdapterRow
from tunery.serving.deployments.tables import DeploymentRow

KEYS_AT_ONCE = 500
PAUSE_SECONDS = 0.05  # between blobs, which leaves the database to other writers


@dataclass
class LateHashes:
    """Hashes one blob at a time. It looks again each hour, since a server of the previous release may be running."""

    platform: Platform
    _keys: list[str] = field(default_factory=list)

    def step(self) -> float:
        """Hash the next blob, if any lacks a hash, and return the seconds until the next call."""
        if not self._keys:
            with self.platform.db.read() as session:
                self._keys = sorted(set(_unhashed_keys(session)))
        if self._keys:
            with suppress(DamagedBlobError):  # it was deleted meanwhile, or its fault has now been logged
                self._record(self._keys.pop())
        return PAUSE_SECONDS if self._keys else HOUR

    def _record(self, key: str) -> None:
        with self.platform.blobs.open(key) as content:  # which checks the size that was recorded
            sha256 = content_hash(content)
        size = self.platform.blobs.size(key)
        row = BlobRow(key=key, sha256=sha256, size=size, stored_at=time.time(), **place_of(key)._asdict())
        with self.platform.db.write() as session:
            if row.kind == "bundles" and not session.get(RecordSizeRow, row.owner_id):
                return  # it was deleted meanwhile, and a backup would take its hash to mean that it is lost
            if not session.exec(select(BlobRow.key).where(BlobRow.key == key)).first():
                session.add(row)


def _unhashed_keys(session: Session) -> Iterator[str]:
    keys = _keys_in_use(session)
    while batch := set(islice(keys, KEYS_AT_ONCE)):
        yield from batch - set(session.exec(select(BlobRow.key).where(col(BlobRow.key).in_(batch))))


def _keys_in_use(session: Session) -> Iterator[str]:
    """Yield the keys of the bundles, files, adapters and merged weights."""
    for tenant_id, bundle_id in session.exec(
        select(RecordSizeRow.tenant_id, RecordSizeRow.id).filter_by(kind="bundles")
    ):
        yield bundles.blob_key(tenant_id, bundle_id)
    files = select(FileRow).where(col(FileRow.deleted_at).is_(None))
    for file in session.exec(files.execution_options(yield_per=KEYS_AT_ONCE)):
        yield file.blob_key
    for prefix in session.exec(select(AdapterRow.blob_prefix).where(col(AdapterRow.deleted_at).is_(None))):
        yield from (prefix + name for name in ADAPTER_FILES)
    for row in session.exec(select(DeploymentRow).where(col(DeploymentRow.deleted_at).is_(None))):
        if row.merge and row.status != "failed":
            yield from (row.weights_prefix + name for name in row.merge["files"])
