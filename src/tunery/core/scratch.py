"""Scratch folders for the slow work that the API does itself, such as trying a grader or previewing a file."""

import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.graders.sandbox.scratch import remove_tree

MAX_AT_ONCE = 8
MAX_AT_ONCE_PER_TENANT = 4


class ScratchFolders:
    """Provides temporary folders. The limit on how many exist at once also limits the work that is done in them."""

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        self.root = platform.settings.data_dir / "graders"
        remove_tree(self.root)
        self.root.mkdir()
        self._in_use: Counter[str] = Counter()
        self._lock = threading.Lock()

    def download(self, blob_key: str, path: Path) -> Path:
        """Copy a blob to `path`, and return the path."""
        with self.platform.blobs.open(blob_key) as content, path.open("wb") as file:
            shutil.copyfileobj(content, file)
        return path

    @contextmanager
    def borrow(self, tenant_id: str) -> Iterator[Path]:
        """Yield a temporary folder, or raise 429 if the tenant or the server has too many in use."""
        with self._lock:
            if self._in_use[tenant_id] >= MAX_AT_ONCE_PER_TENANT or self._in_use.total() >= MAX_AT_ONCE:
                raise ApiError(
                    429, "Too many graders, estimates or previews are in progress. Try again shortly.", retry_after=1
                )
            self._in_use[tenant_id] += 1
        try:
            with tempfile.TemporaryDirectory(dir=self.root) as folder:
                yield Path(folder)
        finally:
            with self._lock:
                self._in_use -= Counter([tenant_id])  # subtracting a Counter also drops the entries that reach zero
