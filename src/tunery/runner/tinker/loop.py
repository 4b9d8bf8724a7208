"""Takes a Tinker model's operations from the control plane's log, runs them on its pool, and posts their outcomes."""

import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

from tunery.engine.attempt import Attempt
from tunery.engine.faults import CannotLoadError
from tunery.memory.budget import DoesNotFitError
from tunery.runner.inputs import fetch_folder
from tunery.runner.pool_client import PoolClient, PoolFailedError, PoolOutOfMemoryError, wait_for_pool
from tunery.schemas import pool_operations as wire
from tunery.schemas.attempts import CHECKPOINT_FILES, JobSpec, Result
from tunery.schemas.base import InvalidInputError
from tunery.schemas.models import ADAPTER_FILES, Layers
from tunery.schemas.tinker_relay import Entry, Outcome, StateUpload

# A checkpoint is made once a new runner would have to replay this much, or `checkpoint_seconds` have passed.
CHECKPOINT_BYTES = 64 * 1024 * 1024
COMMIT_SECONDS = 600  # the reply to a save waits while its tensors are checked

# After one of these, the adapter is as it was before the operation.
_FAILURES = (
    InvalidInputError,
    DoesNotFitError,
    FloatingPointError,
    CannotLoadError,
    PoolOutOfMemoryError,
    PoolFailedError,
)


class _StoppedError(Exception):
    """The runner must stop before it has a pool."""


def relay(attempt: Attempt, spec: JobSpec, layers: Layers) -> Result:
    """Run operations until the job is paused, or until the runner's machine or the pool's is taken back."""
    preempted = attempt.preempted
    signal.signal(signal.SIGTERM, lambda *_: preempted.set())

    def on_wait() -> None:
        attempt.progress()
        if attempt.pausing or preempted.is_set():
            raise _StoppedError

    with suppress(_StoppedError):
        pool = PoolClient(wait_for_pool(attempt, on_wait), attempt.progress, preempted.set)
        settings = spec.hyperparameters
        pool.create(wire.Create(rank=settings.lora_rank, alpha=settings.lora_alpha, seed=spec.seed, layers=layers))
        runner = _Runner(attempt, pool, spec.checkpoint_seconds)
        while not (attempt.pausing or preempted.is_set()):
            runner.take_next()
        runner.checkpoint()
    return Result(preempted=True) if preempted.is_set() else Result(paused=True)


class _Runner:
    """One attempt's place in the log, and what it has run since the last checkpoint."""

    def __init__(self, attempt: Attempt, pool: PoolClient, checkpoint_seconds: float) -> None:
        self._attempt = attempt
        self._pool = pool
        self._checkpoint_seconds = checkpoint_seconds
        self._last_number = -1
        self._caught_up = False
        self._uploads = 0
        self._has_unsaved_step = False
        self._unsaved_bytes = 0
        self._saved_at = time.monotonic()

    def take_next(self) -> None:
        """Run the log's next operation. The control plane waits a moment for one to arrive, and may give none."""
        content = self._attempt.get(f"tinker/next?after={self._last_number}")
        self._attempt.progress()
        entry = Entry.model_validate_json(content) if content else None
        if not self._caught_up and not (entry and entry.replay):
            self._caught_up = True
            self._attempt.start_billing()
        if not entry:
            return
        self._last_number = entry.number
        if isinstance(entry.operation, wire.ForwardBackward | wire.OptimStep):
            self._unsaved_bytes += len(content)
        if entry.replay:
            self._run(entry)
            return
        self._attempt.post("tinker/outcomes", self._outcome(entry), COMMIT_SECONDS)
        is_overdue = time.monotonic() - self._saved_at >= self._checkpoint_seconds
        if isinstance(entry.operation, wire.OptimStep) and (is_overdue or self._unsaved_bytes >= CHECKPOINT_BYTES):
            self.checkpoint()

    def checkpoint(self) -> None:
        """Save the weights and the optimiser's state, so that the log can forget all up to the last step."""
        if not (self._caught_up and self._has_unsaved_step):
            return
        self._save(with_optimizer=True)
        self._attempt.post("tinker/checkpoints", StateUpload(upload=self._uploads), COMMIT_SECONDS)

    def _outcome(self, entry: Entry) -> Outcome:
        result = None
        error = None
        earlier_seconds = self._pool.seconds
        try:
            result = self._run(entry)
        except _FAILURES as failure:
            # The log takes a failed step to have cleared the gradient, and nothing else. After any other failure of a
            # step, the adapter's state is not known, so a new runner must rebuild it and try again.
            if isinstance(entry.operation, wire.OptimStep) and not isinstance(failure, FloatingPointError):
                raise
            error = str(failure)[:2000]
        return Outcome(
            number=entry.number,
            result=result,
            error=error,
            upload=self._uploads if isinstance(entry.operation, wire.Save) and error is None else None,
            seconds=max(0, self._pool.seconds - earlier_seconds),
        )

    def _run(self, entry: Entry) -> wire.Scored | wire.Stepped | None:
        match operation := entry.operation:
            case wire.Forward():
                return self._pool.forward(operation)
            case wire.ForwardBackward():
                return self._pool.forward_backward(operation)
            case wire.OptimStep():
                stepped = self._pool.optim_step(operation)
                self._has_unsaved_step = True
                return stepped
            case wire.Save():
                self._save(operation.with_optimizer)
            case wire.Load():
                self._load(entry.folder or "", operation.with_optimizer)
        return None

    def _save(self, with_optimizer: bool) -> None:
        folder = Path("outputs")
        self._pool.save(folder, with_optimizer)
        self._uploads += 1
        for name in _files(with_optimizer):
            self._attempt.upload(f"{self._uploads}/{name}", folder / name)
            self._attempt.progress()
        shutil.rmtree(folder)
        if with_optimizer:
            self._note_saved()

    def _load(self, name: str, with_optimizer: bool) -> None:
        folder = fetch_folder(self._attempt, name, _files(with_optimizer))
        try:
            self._pool.load(folder, with_optimizer)
        finally:
            shutil.rmtree(folder)
        self._note_saved()

    def _note_saved(self) -> None:
        """Record that a stored state has the adapter's weights, so that a new runner would start from there."""
        self._has_unsaved_step = False
        self._unsaved_bytes = 0
        self._saved_at = time.monotonic()


def _files(with_optimizer: bool) -> tuple[str, ...]:
    return CHECKPOINT_FILES if with_optimizer else ADAPTER_FILES
