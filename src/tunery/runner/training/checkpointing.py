"""Saves a job's checkpoints, and uploads each while the next steps run."""

import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tunery.engine.attempt import Attempt
from tunery.runner.pool_client import PoolClient
from tunery.runner.training.stopwatch import Stopwatch
from tunery.schemas.attempts import CHECKPOINT_FILES, Manifest


class Checkpointer:
    """Writes and uploads checkpoints, and commits each: it posts the manifest, which tells the control plane to use it.

    One upload runs at a time, so checkpoints are committed in order. Time spent waiting for an upload is not billed.
    """

    def __init__(self, attempt: Attempt, stopwatch: Stopwatch) -> None:
        self._attempt = attempt
        self._stopwatch = stopwatch
        self._uploader = ThreadPoolExecutor(1)
        self._upload: Future[None] | None = None
        self._waiting_since: float | None = None

    def save(self, pool: PoolClient, manifest: Manifest, in_background: bool) -> None:
        """Write a checkpoint, upload it and commit it. With `in_background`, return as soon as it is written."""
        self.wait()
        folder = Path("outputs")
        with self._stopwatch.timing("saving"):
            pool.save(folder, step=manifest.step)
        manifest = manifest.model_copy(update={"seconds": self._stopwatch.pop_seconds("saving")})
        self._attempt.send_heartbeat()  # so that the time up to here is counted before the commit bills it
        self._waiting_since = None
        self._upload = self._uploader.submit(
            self._upload_and_commit, folder, manifest, time.monotonic() if in_background else None
        )
        if not in_background:
            self.wait()

    def check(self) -> None:
        """Raise the error of an upload that has failed."""
        if self._upload and self._upload.done():
            self.wait()

    def wait(self) -> None:
        """Wait for the upload in progress, if there is one, and raise its error."""
        upload = self._upload
        if not upload:
            return
        self._upload = None
        if not upload.done():
            self._waiting_since = time.monotonic()
            with self._attempt.not_billed(), self._stopwatch.timing("waiting"):
                upload.exception()  # this waits without raising
            self._stopwatch.pop_seconds("waiting")  # to leave the wait out of the estimates
        upload.result()

    def _upload_and_commit(self, folder: Path, manifest: Manifest, training_since: float | None) -> None:
        for name in CHECKPOINT_FILES:
            self._attempt.upload(f"{manifest.step}/{name}", folder / name)
            self._attempt.progress()
        shutil.rmtree(folder)
        # Training that went on during the upload is billed with the next checkpoint, not with this one.
        later_seconds = (self._waiting_since or time.monotonic()) - training_since if training_since else 0
        self._attempt.post("checkpoints", manifest.model_copy(update={"later_seconds": later_seconds}))
