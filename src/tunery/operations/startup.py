"""Opens the database, the blob store and the compute backend that the settings choose.

The libraries for Kubernetes and S3 are slow to import, so they are imported only if they are chosen.
"""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from filelock import FileLock, Timeout

from tunery.catalog import service as catalog
from tunery.core.blobs import BlobStore, FolderBlobStore
from tunery.core.checked_blobs import CheckedBlobStore
from tunery.core.compute.local import LocalCompute
from tunery.core.compute.local_gpus import LocalGpus
from tunery.core.compute.local_tools import NVIDIA_DEVICE
from tunery.core.compute.types import Compute
from tunery.core.database import Database
from tunery.core.errors import StartupError
from tunery.core.platform import Platform
from tunery.core.settings import Settings
from tunery.operations.unhashed_blobs import seems_whole

# Added to the deadline of a Kubernetes Job, so that Kubernetes ends the Job only if no server has timed it out first.
DEADLINE_SLACK_SECONDS = 3600


@contextmanager
def open_platform(settings: Settings, internal_url: str) -> Iterator[Platform]:
    """Lock the data folder, migrate the database, add the shipped base models, and yield the platform.

    Workloads reach the API at `internal_url`, unless the settings name another address.
    """
    with locked(settings), closing(open_database(settings)) as db:
        db.migrate()
        store = open_blobs(settings)
        blobs = CheckedBlobStore(store, db, partial(seems_whole, store, db))
        platform = Platform(settings, db, blobs, open_compute(settings), settings.internal_url or internal_url)
        catalog.seed(platform)
        yield platform


@contextmanager
def locked(settings: Settings) -> Iterator[None]:
    """Hold the data folder's lock, so that no other server uses the folder meanwhile."""
    folder = settings.data_dir
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / "lock").acquire(blocking=False)
    except Timeout:
        raise StartupError(f"Another server is using {folder}. Stop it, or choose another --data-dir.") from None
    with lock:
        yield


def open_database(settings: Settings) -> Database:
    return Database(settings.database_url or f"sqlite:///{settings.data_dir / 'tunery.db'}")


def open_blobs(settings: Settings) -> BlobStore:
    """Return the bare store, which checks no hashes."""
    url = settings.blob_url or ""
    if url.startswith("s3://"):
        from tunery.core.s3_blobs import S3BlobStore

        return S3BlobStore(url)
    return FolderBlobStore(Path(unquote(url.removeprefix("file://"))) if url else settings.data_dir / "blobs")


def open_compute(settings: Settings) -> Compute:
    if settings.compute == "local":
        forks = settings.fork_workloads and sys.platform == "linux"
        gpus = LocalGpus.find(settings.gpu_memory) if NVIDIA_DEVICE.exists() else None
        return LocalCompute(settings.data_dir / "workloads", forks, gpus)
    if not (settings.kubernetes and settings.internal_url and settings.secret_key):
        raise StartupError(
            "TUNERY_COMPUTE=kubernetes needs TUNERY_KUBERNETES, TUNERY_INTERNAL_URL and TUNERY_SECRET_KEY."
        )
    from tunery.core.compute.kubernetes.compute import KubernetesCompute

    return KubernetesCompute(settings.kubernetes, job_deadline_seconds(settings))


def job_deadline_seconds(settings: Settings) -> float:
    """Return the seconds after which Kubernetes ends a workload's Job.

    A runner's pod is already running while its training pool waits in the cluster's queue, and then for a node.
    Those waits do not count against the job's time limit, so they are added to it.
    """
    waiting_seconds = settings.queue_timeout_seconds + settings.pending_timeout_seconds
    return waiting_seconds + settings.attempt_timeout_seconds + DEADLINE_SLACK_SECONDS
