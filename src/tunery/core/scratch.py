"""Scratch folders for the slow work that the API does itself, such as trying a grader or previewing a file."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tunery.core.blobs import chunks
from tunery.core.platform import Platform
from tunery.core.slow_work import paced
from tunery.graders.sandbox.scratch import remove_tree


class ScratchFolders:
    """Provides temporary folders. `core.slow_work` limits how much work, and so how many folders, there can be."""

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        self.root = platform.settings.data_dir / "graders"
        remove_tree(self.root)
        self.root.mkdir()

    def download(self, blob_key: str, path: Path) -> Path:
        """Copy a blob to `path`, and return the path."""
        self.platform.disk.require_room(scratch=self.platform.blobs.size(blob_key))
        with self.platform.blobs.open(blob_key) as content, path.open("wb") as file:
            file.writelines(paced(chunks(content)))
        return path

    @contextmanager
    def borrow(self) -> Iterator[Path]:
        """Yield a temporary folder."""
        self.platform.disk.require_room()
        with tempfile.TemporaryDirectory(dir=self.root) as folder:
            yield Path(folder)
