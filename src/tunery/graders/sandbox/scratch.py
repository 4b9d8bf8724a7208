"""Measures and removes a worker's scratch folder, which is the only place where a tenant's code may write."""

import os
import stat
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MAX_BYTES = 64 * 1024 * 1024
MAX_ENTRIES = 1000


def overuse(folder: Path, pid: int) -> str | None:
    """Describe the limit on files that the process has exceeded, or return None.

    The parent polls with this function because setting a disk quota would need privileges.
    """
    sizes: dict[int, int] = {}  # by inode
    try:
        for status in _entries(folder):
            sizes[status.st_ino] = status.st_size
            if len(sizes) > MAX_ENTRIES:
                return f"made more than {MAX_ENTRIES:,} files"
    except OSError:
        return "made a folder that is unreadable or too deep"
    sizes.update((status.st_ino, status.st_size) for status in _deleted_but_open(pid))
    if set(_deleted_but_mapped(folder, pid)) - sizes.keys():
        return "kept a deleted file mapped"  # its size cannot be read without privilege
    return f"wrote more than {MAX_BYTES // 2**20} MB" if sum(sizes.values()) > MAX_BYTES else None


def remove_tree(folder: Path) -> None:
    """Delete a folder. Unlike `shutil.rmtree`, this copes with any depth and with folders that deny their owner."""
    for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
        subprocess.run([*command, folder.absolute()], stderr=subprocess.DEVNULL, check=False)


def _entries(folder: Path) -> Iterator[os.stat_result]:
    waiting = [str(folder)]
    while waiting:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    yield entry.stat(follow_symlinks=False)
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)


def _deleted_but_open(pid: int) -> Iterator[os.stat_result]:
    for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
        with suppress(OSError):
            status = descriptor.stat()
            if stat.S_ISREG(status.st_mode) and not status.st_nlink:
                yield status


def _deleted_but_mapped(folder: Path, pid: int) -> Iterator[int]:
    """Yield the inodes of files from the folder that are deleted, but that the process still has mapped in memory."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/maps").read_bytes().split(b"\n"):
            if line.endswith(b" (deleted)") and f"/{folder.name}/".encode() in line:
                yield int(line.split()[4])
