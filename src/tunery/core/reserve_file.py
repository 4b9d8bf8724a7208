"""A file beside the SQLite database that holds room on the disk, and gives it up when the disk is full.

Deleting anything takes a write to the database, so on a disk that is full to the last byte nothing could be deleted.
The room is given up a slice at a time, because whatever filled the disk may take each slice too.
"""

import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path

MB = 2**20
# SQLite reuses its write-ahead log once that has reached 4 MB, so within a slice it can go on writing.
SLICE_BYTES = 8 * MB
RESERVE_BYTES = 8 * SLICE_BYTES
# A disk with less free than this counts as full. It is more than a slice, so giving one up does not end the shortage.
FULL_BYTES = 2 * SLICE_BYTES


class ReserveFile:
    """The file that holds room on SQLite's disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        try:
            return self.path.stat().st_size
        except FileNotFoundError:
            return 0

    def release(self) -> None:
        """Shrink the file until a slice of the disk is free, or until the file is empty."""
        with self._lock, suppress(OSError):
            missing = SLICE_BYTES - shutil.disk_usage(self.path.parent).free
            if missing > 0:
                os.truncate(self.path, max(0, self.size - missing))

    def refill(self) -> None:
        """Grow the file towards its whole size, as far as that leaves the disk well short of full."""
        with self._lock, suppress(OSError):
            size = self.size
            added = min(RESERVE_BYTES - size, shutil.disk_usage(self.path.parent).free - 2 * FULL_BYTES)
            if added > 0:
                with self.path.open("ab") as file:
                    if hasattr(os, "posix_fallocate"):
                        os.posix_fallocate(file.fileno(), size, added)
                    else:  # macOS
                        file.write(bytes(added))
