"""The blob store seam, and its embedded side: a folder."""

import hashlib
import io
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Protocol, cast

CHUNK_BYTES = 1024 * 1024


class BlobStore(Protocol):
    """Keys are paths made from our own ids, never from a user's text. A missing key is FileNotFoundError."""

    def put(self, key: str, content: IO[bytes]) -> None:
        """Store it whole and durably, or not at all."""

    def open(self, key: str) -> IO[bytes]: ...

    def size(self, key: str) -> int: ...

    def keys(self, prefix: str) -> list[str]:
        """Every key under a prefix that ends in a slash."""

    def delete(self, key: str) -> None:
        """Deleting what is not there is no error."""


class FolderBlobStore:
    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, key: str, content: IO[bytes]) -> None:
        path = self._path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
        try:
            with os.fdopen(descriptor, "wb") as file:
                shutil.copyfileobj(content, file, CHUNK_BYTES)
                file.flush()
                os.fsync(descriptor)
            Path(partial).replace(path)
        finally:
            Path(partial).unlink(missing_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def open(self, key: str) -> IO[bytes]:
        return self._path(key).open("rb")

    def size(self, key: str) -> int:
        return self._path(key).stat().st_size

    def keys(self, prefix: str) -> list[str]:
        found = (Path(folder, name) for folder, _, names in os.walk(self._path(prefix)) for name in names)
        return sorted(path.relative_to(self._root).as_posix() for path in found)

    def delete(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)
        with suppress(OSError):
            self._path(key).parent.rmdir()

    def _path(self, key: str) -> Path:
        if key.startswith("/") or ".." in key.split("/"):
            raise ValueError(f"not a blob key: {key!r}")
        return self._root / key


def chunks(content: IO[bytes]) -> Iterator[bytes]:
    """Read an open blob to its end, and close it."""
    with content:
        yield from iter(lambda: content.read(CHUNK_BYTES), b"")


def tar_of(blobs: BlobStore, prefix: str, names: Sequence[str], modified_at: float) -> Iterator[bytes]:
    """A tar of the blobs under `prefix`, made as it is read. They are opened at once, so a later delete is harmless."""
    members = [(name, blobs.size(prefix + name), blobs.open(prefix + name)) for name in names]

    def archive() -> Iterator[bytes]:
        for name, size, content in members:
            member = tarfile.TarInfo(name)
            member.size, member.mtime = size, int(modified_at)
            yield member.tobuf()
            yield from chunks(content)
            yield bytes(-size % tarfile.BLOCKSIZE)
        yield bytes(2 * tarfile.BLOCKSIZE)

    return archive()


def content_hash(content: IO[bytes]) -> str:
    """It leaves the file at its start."""
    content.seek(0)
    found = hashlib.file_digest(cast(io.BufferedReader, content), "sha256").hexdigest()
    content.seek(0)
    return found
