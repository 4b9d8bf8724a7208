"""The blob store holds files such as datasets and checkpoints. This is its interface, and its local implementation."""

import hashlib
import io
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, Protocol, cast

CHUNK_BYTES = 1024 * 1024
PARTIAL = ".partial"  # ends the name of a file that is still being written


class BlobStore(Protocol):
    """Stores files by key. Keys are paths made from our own ids, never from a user's text.

    A missing key raises `FileNotFoundError`, which the platform's `CheckedBlobStore` turns into an error for users.
    """

    def put(self, key: str, content: IO[bytes]) -> None:
        """Store `content` atomically and durably."""

    def open(self, key: str) -> IO[bytes]: ...

    def size(self, key: str) -> int: ...

    def keys(self, prefix: str) -> list[str]:
        """Return every key under a prefix that ends in a slash."""

    def delete(self, key: str) -> None:
        """Delete a blob. A missing key is not an error."""

    def discard_unfinished(self, before: float) -> None:
        """Discard the parts of the writes that were interrupted before this time. They never show among the keys."""


class FolderBlobStore:
    """A `BlobStore` in a local folder, with one file for each key."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, key: str, content: IO[bytes]) -> None:
        path = self._path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=PARTIAL)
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
        return [key for key in self._files(prefix) if not key.endswith(PARTIAL)]

    def delete(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)
        with suppress(OSError):
            self._path(key).parent.rmdir()

    def discard_unfinished(self, before: float) -> None:
        for name in self._files("tenants/"):
            with suppress(FileNotFoundError):  # the write has just finished
                if name.endswith(PARTIAL) and self._path(name).stat().st_mtime < before:
                    self.delete(name)

    def _files(self, prefix: str) -> list[str]:
        paths = (Path(folder, name) for folder, _, names in os.walk(self._path(prefix)) for name in names)
        return sorted(path.relative_to(self._root).as_posix() for path in paths)

    def _path(self, key: str) -> Path:
        if key.startswith("/") or ".." in key.split("/"):
            raise ValueError(f"not a blob key: {key!r}")
        return self._root / key


class SeekableReader(io.RawIOBase):
    """The base of a blob's read-only file object. A subclass supplies `read` and `seek`."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def chunks(content: IO[bytes]) -> Iterator[bytes]:
    """Read an open blob to its end, and close it."""
    with content:
        yield from iter(lambda: content.read(CHUNK_BYTES), b"")


def tar_of(blobs: BlobStore, prefix: str, names: Sequence[str], modified_at: float) -> Iterator[bytes]:
    """Stream a tar of the named blobs under `prefix`. All are opened first, so deleting them later is harmless."""
    with ExitStack() as stack:
        members = [(name, blobs.size(prefix + name), stack.enter_context(blobs.open(prefix + name))) for name in names]
        opened = stack.pop_all()

    def archive() -> Iterator[bytes]:
        with opened:
            for name, size, content in members:
                member = tarfile.TarInfo(name)
                member.size = size
                member.mtime = int(modified_at)
                yield member.tobuf()
                yield from chunks(content)
                yield bytes(-size % tarfile.BLOCKSIZE)
        yield bytes(2 * tarfile.BLOCKSIZE)

    return archive()


def content_hash(content: IO[bytes]) -> str:
    """Return the SHA-256 of a whole file in hex, and rewind the file."""
    content.seek(0)
    sha256 = hashlib.file_digest(cast(io.BufferedReader, content), "sha256").hexdigest()
    content.seek(0)
    return sha256
