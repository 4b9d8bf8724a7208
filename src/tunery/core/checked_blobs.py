"""Records the size and hash of every blob that is stored, and checks every blob that is read against them."""

import errno
import hashlib
import io
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import IO, Literal, NamedTuple, cast

from sqlalchemy import delete, update
from sqlmodel import col, select

from tunery.core import metrics
from tunery.core.blobs import CHUNK_BYTES, BlobStore, SeekableReader, chunks
from tunery.core.database import Database
from tunery.core.errors import ApiError
from tunery.core.tables import BlobRow
from tunery.schemas.attempts import DATA_DAMAGED

log = logging.getLogger(__name__)

# A blob up to this size is hashed before its first byte is handed out. A larger one would keep its reader waiting past
# a client's timeout, so it is hashed as it is read, and its last bytes are withheld if it is damaged.
CHECK_FIRST_BYTES = 64 * 1024 * 1024
# How long a large blob that was found damaged is refused unread, so that the reader's retry is told the cause.
REFUSE_SECONDS = 60.0

Fault = Literal["missing", "damaged"]


class Place(NamedTuple):
    """What a blob's key says about it. A tenant's keys begin `tenants/<tenant_id>/<kind>/<owner_id>/`."""

    tenant_id: str | None
    kind: str  # files, adapters, jobs, deployments, bundles or ledger
    owner_id: str


def place_of(key: str) -> Place:
    match key.split("/"):
        case ["tenants", tenant_id, kind, owner_id, *_]:
            return Place(tenant_id, kind, owner_id)
    return Place(None, "", key)


def name_of(key: str) -> str:
    """Return what a blob is a part of, in the words that its owner knows it by."""
    _, kind, owner_id = place_of(key)
    if kind == "ledger":
        return f"the archived charges of {owner_id}"
    if kind == "jobs":
        return f"the checkpoint at step {key.split('/')[-2]} of {owner_id}"
    return f"the merged weights of {owner_id}" if kind == "deployments" else owner_id


class DamagedBlobError(ApiError):
    """A blob is missing, or is not what was stored. The status is 409, since a client would retry a 5xx in vain."""

    def __init__(self, key: str, fault: Fault) -> None:
        remedies = {
            "files": "Upload the file again, or ask",
            "adapters": "Import the adapter again, or ask",
            "bundles": "Upload the folder again, or ask",
            "jobs": "Use another checkpoint, or ask",
            "deployments": "Deploy the model again, or ask",
        }
        advice = f"{remedies.get(place_of(key).kind, 'Ask')} the operator to restore it from a backup."
        super().__init__(409, f"The server's copy of {name_of(key)} is {fault}. {advice}", code=DATA_DAMAGED)


class CheckedBlobStore:
    """A `BlobStore` over another, which raises `DamagedBlobError` for a blob that is missing or has changed.

    It takes only seekable content, and must not be changed from inside a write transaction. A blob with no recorded
    hash, as an earlier release leaves them, is judged by `seems_whole`.
    """

    def __init__(self, store: BlobStore, db: Database, seems_whole: Callable[[str], bool]) -> None:
        self._store = store
        self._db = db
        self._seems_whole = seems_whole

    def put(self, key: str, content: IO[bytes]) -> None:
        """Record the hash before storing the content, so that no kill can leave a blob without its record."""
        start = content.tell()
        sha256 = hashlib.sha256()
        while chunk := content.read(CHUNK_BYTES):
            sha256.update(chunk)
        size = content.tell() - start
        content.seek(start)
        row = BlobRow(key=key, sha256=sha256.hexdigest(), size=size, **place_of(key)._asdict())
        with self._db.write() as session:
            session.merge(row)
        self._store.put(key, content)
        self._update(key, stored_at=time.time(), damaged_at=None)

    def open(self, key: str) -> IO[bytes]:
        with ExitStack() as on_failure:
            try:
                content = on_failure.enter_context(self._store.open(key))
                checked = self._checked(key, content)
            except FileNotFoundError:
                raise _report(key, "missing") from None
            on_failure.pop_all()
        return checked

    def size(self, key: str) -> int:
        try:
            return self._store.size(key)
        except FileNotFoundError:
            raise _report(key, "missing") from None

    def keys(self, prefix: str) -> list[str]:
        return self._store.keys(prefix)

    def delete(self, key: str) -> None:
        self._store.delete(key)
        with self._db.write(exclusive=False) as session:
            session.exec(delete(BlobRow).where(col(BlobRow.key) == key))

    def discard_unfinished(self, before: float) -> None:
        """Discard what interrupted writes left in the store, and then the records of the blobs that never arrived."""
        self._store.discard_unfinished(before)
        unfinished = col(BlobRow.stored_at).is_(None) & (col(BlobRow.created_at) < before)
        with self._db.read() as session:
            keys = session.exec(select(BlobRow.key).where(unfinished)).all()
        for key in keys:
            try:
                self._store.size(key)
            except FileNotFoundError:
                with self._db.write(exclusive=False) as session:
                    session.exec(delete(BlobRow).where(col(BlobRow.key) == key, unfinished))

    def _checked(self, key: str, content: IO[bytes]) -> IO[bytes]:
        with self._db.read() as session:
            rows = session.exec(select(BlobRow).where(BlobRow.key == key)).all()
        if not rows:
            if not self._seems_whole(key):
                raise _report(key, "damaged")
            return content
        size = content.seek(0, io.SEEK_END)
        content.seek(0)
        hashes = [row.sha256 for row in rows if row.size == size]
        if not hashes or any(time.time() < (row.damaged_at or 0) + REFUSE_SECONDS for row in rows):
            raise _report(key, "damaged")

        def damaged() -> DamagedBlobError:
            error = _report(key, "damaged")
            if size > CHECK_FIRST_BYTES:
                self._update(key, damaged_at=time.time())
            return error

        reader = _CheckingReader(content, size, hashes, damaged)
        if size <= CHECK_FIRST_BYTES:
            reader.seek(0)
        return cast(IO[bytes], reader)

    def _update(self, key: str, **columns: float | None) -> None:
        with self._db.write(exclusive=False) as session:
            session.exec(update(BlobRow).where(col(BlobRow.key) == key).values(**columns))


def is_whole(blobs: BlobStore, key: str) -> bool:
    """Read a blob to its end, and return whether it passed its check."""
    try:
        for _ in chunks(blobs.open(key)):
            pass
    except DamagedBlobError:
        return False
    return True


def _report(key: str, fault: Fault) -> DamagedBlobError:
    """Tell the operator of a blob's fault, and return the error for its reader."""
    log.error("The blob %s is %s. Copy its folder back from the blobs of a backup.", key, fault)
    metrics.DAMAGED_BLOBS.labels(fault).inc()
    return DamagedBlobError(key, fault)


class _CheckingReader(SeekableReader):
    """A blob that is hashed as it is read. The read that reaches its end raises if the hash is wrong.

    A reader that seeks may never reach the end, so the first seek reads and checks all that is left.
    """

    def __init__(
        self, content: IO[bytes], size: int, hashes: Sequence[str], damaged: Callable[[], DamagedBlobError]
    ) -> None:
        self._content = content
        self._size = size
        self._hashes = hashes
        self._damaged = damaged
        self._sha256 = hashlib.sha256()
        self._position = 0
        self._passed = False

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + (0, self._position, self._size)[whence]
        while not self._passed:
            self.read(CHUNK_BYTES)
        self._position = self._content.seek(target)
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        left = max(0, self._size - self._position)
        wanted = left if size < 0 else min(size, left)
        try:
            data = self._content.read(wanted)
        except OSError as error:
            if error.errno == errno.EIO:  # the disk cannot read a part of the file
                raise self._damaged() from error
            raise
        if len(data) < wanted:
            raise self._damaged()
        self._position += len(data)
        if not self._passed:
            self._sha256.update(data)
            if self._position == self._size:
                if self._sha256.hexdigest() not in self._hashes:
                    raise self._damaged()
                self._passed = True
        return data

    def close(self) -> None:
        self._content.close()
        super().close()
