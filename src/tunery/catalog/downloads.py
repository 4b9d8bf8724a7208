"""Fills the shared model cache for workloads that have no network of their own."""

import logging
import threading
import time
from pathlib import Path

from huggingface_hub import constants

from tunery.core.errors import ApiError
from tunery.schemas.models import CatalogEntry
from tunery.weights import hub_folder

log = logging.getLogger(__name__)

RETRY_SECONDS = 60

_lock = threading.Lock()
_not_before: dict[Path, float] = {}


def require_cached(entry: CatalogEntry) -> None:
    """Where it is not, this starts the download and refuses for now. It never waits, so a transaction may call it."""
    if Path(entry.source).is_absolute() or (mark := _mark(entry)).exists():
        return
    with _lock:
        if time.monotonic() >= _not_before.get(mark, 0):
            _not_before[mark] = float("inf")
            threading.Thread(target=_download, args=[entry], daemon=True).start()
        state = (
            "is being downloaded"
            if _not_before[mark] == float("inf")
            else "could not be downloaded; the server's log says why"
        )
    raise ApiError(503, f"{entry.id} {state}. Try again shortly.", "model", "model_unavailable", retry_after=20)


def mark_cached(entry: CatalogEntry) -> None:
    (mark := _mark(entry)).parent.mkdir(parents=True, exist_ok=True)
    mark.touch()


def _mark(entry: CatalogEntry) -> Path:
    """The cache alone cannot tell a finished download from one that was cut off between two files."""
    return Path(constants.HF_HOME, "tunery-complete", f"{entry.source.replace('/', '--')}@{entry.revision}")


def _download(entry: CatalogEntry) -> None:
    try:
        hub_folder(entry.source, entry.revision)
        mark_cached(entry)
    except Exception:
        log.exception("%s could not be downloaded", entry.id)
    _not_before[_mark(entry)] = time.monotonic() + RETRY_SECONDS
