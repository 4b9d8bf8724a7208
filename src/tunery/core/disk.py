"""The free room on the disks that the server writes to.

A disk is *low* when it has less free than `TUNERY_MIN_FREE_DISK`. Whatever would take more of it is then refused, so
that the database can still bill and delete. A disk is *full* when next to nothing is free.
"""

import errno
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from tunery.core.errors import ApiError
from tunery.core.reserve_file import FULL_BYTES, MB
from tunery.core.settings import Settings
from tunery.schemas.storage import DEFAULT_QUOTA_BYTES

# Unless the operator sets it, the room that is kept free is this share of the disk, within these bounds.
KEPT_SHARE = 0.05
MIN_KEPT_BYTES = 2 * FULL_BYTES
MAX_KEPT_BYTES = 1024 * MB
QUOTA_SHARE = 0.25  # the most of a local blob store's disk that a tenant's default quota covers
NO_ROOM = (
    "The server's disk has too little room to store this. "
    "Delete files or models that you no longer need, or ask the operator to make room."
)


def is_out_of_room(error: BaseException | None) -> bool:
    """Return whether a write failed because its disk, or its user's quota on that disk, is full."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def no_room() -> ApiError:
    return ApiError(503, NO_ROOM, code="disk_full")


@dataclass(frozen=True)
class Room:
    """The room on the disk that holds a folder, in bytes."""

    folder: Path
    device: int
    free: int
    kept: int  # how much must stay free

    @property
    def is_low(self) -> bool:
        return self.free < self.kept

    @property
    def is_full(self) -> bool:
        return self.free < FULL_BYTES

    def __str__(self) -> str:
        return f"{self.folder} has {self.free // MB:,} MB free, and {self.kept // MB:,} MB must stay free"


class NoRoomError(ApiError):
    """A disk was measured and cannot take a write. It could if `needed` bytes were free."""

    def __init__(self, room: Room, needed: int) -> None:
        super().__init__(503, NO_ROOM, code="disk_full")
        self.room = room
        self.needed = needed


class Disk:
    """The disks of the data folder, a local blob store and a SQLite database, which are usually one disk.

    `is_low` is what the latest `look` found. `low_at` and `full_at` are when a look last found a disk low or full.
    """

    def __init__(self, settings: Settings, database_folder: Path | None) -> None:
        self.is_low = False
        self.low_at = 0.0
        self.full_at = 0.0
        self._settings = settings
        url = settings.blob_url
        self._blob_folders = [] if url else [settings.data_dir / "blobs"]
        if url and url.startswith("file://"):
            self._blob_folders = [Path(unquote(url.removeprefix("file://")))]
        self._folders = [settings.data_dir, *self._blob_folders, *filter(None, [database_folder])]

    def look(self) -> Room:
        """Measure the disks, note what was found, and return the room on the one with the least to spare."""
        rooms = [self.room(folder) for folder in self._folders]
        self.is_low = any(room.is_low for room in rooms)
        if self.is_low:
            self.low_at = time.time()
        if any(room.is_full for room in rooms):
            self.full_at = time.time()
        return min(rooms, key=lambda room: (not room.is_full, room.free - room.kept))

    def room(self, folder: Path) -> Room:
        """Return the room on the disk that holds the folder, or that will hold it once it is made."""
        existing = _existing(folder)
        total, _, free = shutil.disk_usage(existing)
        kept = self._settings.min_free_disk or min(MAX_KEPT_BYTES, int(KEPT_SHARE * total))
        return Room(folder, existing.stat().st_dev, free, max(MIN_KEPT_BYTES, kept))

    def default_quota(self) -> int:
        """Return a new tenant's storage quota. Unless the operator sets it, one tenant cannot fill the disk."""
        if self._settings.storage_quota is not None:
            return int(self._settings.storage_quota)
        shares = [QUOTA_SHARE * shutil.disk_usage(_existing(folder)).total for folder in self._blob_folders]
        return int(min([DEFAULT_QUOTA_BYTES, *shares])) // 10**6 * 10**6

    def require_room(self, scratch: int = 0, stored: int = 0, spooled: int = 0) -> None:
        """Raise 503 if a disk is low, or would be with so many more bytes.

        `scratch` bytes go into the data folder, `stored` bytes into the blob store, and `spooled` bytes into the
        system's temporary folder.
        """
        uses = [(self._settings.data_dir, scratch), *((folder, stored) for folder in self._blob_folders)]
        uses += [(folder, 0) for folder in self._folders]
        if spooled:
            uses.append((Path(tempfile.gettempdir()), spooled))
        self.require_room_in(uses)

    def require_room_in(self, uses: Iterable[tuple[Path, int]]) -> None:
        """Raise 503 unless each folder can take so many more bytes. Folders on one disk share its room."""
        needed = Counter[int]()
        rooms: dict[int, Room] = {}
        for folder, size in uses:
            room = self.room(folder)
            rooms.setdefault(room.device, room)
            needed[room.device] += size
        for device, room in rooms.items():
            if room.free - needed[device] < room.kept:
                raise NoRoomError(room, room.kept + needed[device])


def _existing(folder: Path) -> Path:
    """Return the folder, or its nearest parent if it has not been made yet."""
    return next(path for path in (folder, *folder.parents) if path.exists())
