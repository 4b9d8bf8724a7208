"""Downloads models into the shared cache in the background, for workloads that have no network access of their own."""

import logging
import math
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from huggingface_hub import constants

from tunery.catalog.sources import is_hub_id
from tunery.core.errors import ApiError
from tunery.schemas.models import CatalogEntry, ServingWeights
from tunery.weights import hub_folder

log = logging.getLogger(__name__)

RETRY_SECONDS = 60

_lock = threading.Lock()
_retry_at: dict[Path, float] = {}  # by marker file: when a download may next start, or infinity while one runs


def require_cached(entry: CatalogEntry) -> None:
    """Raise a 503 unless the model's files are cached, and start their download if they are not.

    This never waits for the download, so it is safe to call inside a transaction.
    """
    if _missing(entry):
        raise in_background(entry, partial(_download, entry))


def in_background(entry: CatalogEntry, download: Callable[[], None]) -> ApiError:
    """Start the model's `download`, unless it is running or has just failed. Return the 503 to answer with."""
    marker = _marker_file(entry)
    with _lock:
        if time.monotonic() >= _retry_at.get(marker, 0):
            _retry_at[marker] = math.inf
            threading.Thread(target=_run, args=[entry, download], daemon=True).start()
        if _retry_at[marker] == math.inf:
            message = f"{entry.id} is being downloaded. Try again shortly."
        else:
            message = f"{entry.id} could not be downloaded. The server's log tells the operator why."
    return ApiError(503, message, "model", "model_unavailable", retry_after=20)


def mark_cached(entry: CatalogEntry) -> None:
    """Record that all of the model's files are in the cache, those of its serving weights too."""
    for marker in map(_marker_file, _missing(entry)):
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _missing(entry: CatalogEntry) -> list[CatalogEntry | ServingWeights]:
    """Return those of the entry's checkpoints that come from Hugging Face and are not known to be cached."""
    return [each for each in entry.checkpoints if is_hub_id(each.source) and not _marker_file(each).exists()]


def _marker_file(entry: CatalogEntry | ServingWeights) -> Path:
    """Return the path of the file whose existence means that the model's download is complete.

    The cache alone cannot tell a finished download from one that was cut off between two files.
    """
    return Path(constants.HF_HOME, "tunery-complete", f"{entry.source.replace('/', '--')}@{entry.revision}")


def _download(entry: CatalogEntry) -> None:
    for checkpoint in _missing(entry):
        hub_folder(checkpoint.source, checkpoint.revision)
    mark_cached(entry)


def _run(entry: CatalogEntry, download: Callable[[], None]) -> None:
    retry_at = 0.0
    try:
        download()
    except Exception:
        log.exception("%s could not be downloaded", entry.id)
        retry_at = time.monotonic() + RETRY_SECONDS
    with _lock:
        _retry_at[_marker_file(entry)] = retry_at
