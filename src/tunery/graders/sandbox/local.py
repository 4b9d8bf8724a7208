"""Starts sandboxes on this machine, and unpacks the bundles that they read."""

import tempfile
import threading
import zipfile
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path

from tunery.graders.sandbox.process import Sandbox
from tunery.graders.types import CodeKind


@dataclass
class LocalSandboxes:
    """The `Sandboxes` of this machine. Each bundle is unpacked once, and stays until `parent` is removed."""

    parent: Path  # where scratch folders are made
    # Whether to confine the code, as `self_test.choose_confinement` decides. It is asked only if a sandbox is needed.
    confined: Callable[[], bool] = lambda: True
    download: Callable[[str], Path] | None = None  # fetches a bundle by its id, if the code may have one
    watch: Callable[[int], None] = lambda _: None  # see `Sandbox`
    _folders: dict[str, Path] = field(default_factory=dict, init=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    def start(self, kind: CodeKind, bundle: str | None) -> Sandbox:
        return Sandbox(self.parent, self.confined(), self._folder_of(bundle) if bundle else None, kind, self.watch)

    def watched(self, watch: Callable[[int], None]) -> "LocalSandboxes":
        """Return a copy with another `watch`, which shares the unpacked bundles."""
        sandboxes = copy(self)
        sandboxes.watch = watch
        return sandboxes

    def _folder_of(self, bundle: str) -> Path:
        assert self.download
        with self._lock:
            if bundle not in self._folders:
                self._folders[bundle] = unpacked(self.download(bundle), self.parent)
            return self._folders[bundle]


def unpacked(bundle: Path, parent: Path) -> Path:
    """Extract a bundle (a zip of a tenant's code and its packages) into a new folder under `parent`, and return it."""
    folder = Path(tempfile.mkdtemp(prefix="bundle-", dir=parent)).resolve()
    with zipfile.ZipFile(bundle) as archive:
        archive.extractall(folder)
    return folder
