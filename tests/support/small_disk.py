"""A real file system that is small enough to fill. Mounting it needs root."""

import shutil
import subprocess
from contextlib import contextmanager, suppress

MB = 2**20


class SmallDisk:
    def __init__(self, folder):
        self.folder = folder
        self._filler = folder / "filler"

    @property
    def free(self):
        return shutil.disk_usage(self.folder).free

    def fill(self, leaving=0):
        """Take all the room but so many bytes, as another program would."""
        with suppress(OSError), self._filler.open("ab", buffering=0) as file:
            while (excess := self.free - leaving) > 0:
                file.write(bytes(min(excess, MB)))

    def empty(self):
        self._filler.unlink()


@contextmanager
def mounted(folder, megabytes=200):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", folder], check=True)
    try:
        yield SmallDisk(folder)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
