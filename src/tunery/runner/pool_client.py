"""A runner's client for its adapter on a training pool. `tunery.schemas.pool_operations` describes the operations."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

import httpx

from tunery.engine.attempt import PATIENCE_SECONDS, Attempt
from tunery.engine.faults import CannotLoadError
from tunery.memory.budget import DoesNotFitError
from tunery.runner.pool_samplings import PoolSamplings
from tunery.schemas import pool_operations as wire
from tunery.schemas.attempts import CHECKPOINT_FILES, INVALID_ADAPTER, PoolAccess
from tunery.schemas.base import InvalidInputError
from tunery.schemas.models import ADAPTER_FILES

Result = TypeVar("Result")
Progress = Callable[[], None]

# The least and the most time between questions to the control plane, while the pool starts. That can take hours.
POLL_SECONDS = 0.1
LONGEST_POLL_SECONDS = 2.0
REQUEST_SECONDS = 120


class PoolOutOfMemoryError(Exception):
    """The pool ran out of memory on one of this adapter's operations."""


class PoolFailedError(Exception):
    """The pool hit an unexpected error on one of this adapter's operations."""


class PoolAbandonedError(PoolFailedError):
    """The runner itself gave up this operation or sampling."""


def wait_for_pool(attempt: Attempt, on_wait: Progress) -> PoolAccess:
    """Wait until the replica that the job was placed on is ready. `on_wait` may raise to give up."""
    began = time.monotonic()
    while not (content := attempt.get("pool")):
        on_wait()
        time.sleep(min(POLL_SECONDS + (time.monotonic() - began) / 100, LONGEST_POLL_SECONDS))
    return PoolAccess.model_validate_json(content)


class PoolClient:
    """Runs operations on one adapter, in the order in which they are submitted, and samplings beside them.

    `on_progress` is called about every second while an operation is awaited, and may raise to abandon the operation.
    `on_stopping` is called if the pool's machine is being taken back.
    """

    def __init__(self, access: PoolAccess, on_progress: Progress, on_stopping: Progress = lambda: None) -> None:
        self.operation_seconds = 0.0  # the part of `seconds` that was not spent on samplings
        self.version = 0  # how many updates the adapter's optimiser has made
        self._on_progress = on_progress
        self._on_stopping = on_stopping
        self._seconds_by_operation: defaultdict[str, float] = defaultdict(float)
        self._number = 0
        self._abandoning = threading.Event()
        self._sender = ThreadPoolExecutor(1)
        self._http = _connect(access)
        self._samplings = PoolSamplings(lambda: partial(_send, _connect(access)), _exception, on_stopping)

    @property
    def seconds(self) -> float:
        """The adapter's share of the pool's time so far."""
        return self.operation_seconds + self._samplings.seconds

    def create(self, request: wire.Create, start: Path | None = None) -> wire.Created:
        """Create the adapter. `start` is the folder of the adapter that a warm start begins from."""
        if start:
            self._send_files(start, ADAPTER_FILES)
        return self.result(self.submit(request, wire.Created))

    def sample(self, request: wire.Sample) -> list[Future[wire.Answer]]:
        """Start a sampling, from any thread. Return a future for each row, which is set as soon as that row ends.

        It sees every update that has returned. The futures' callbacks hold up other answers, so they must be brief.
        """
        rows = sum(prompt.count for prompt in request.prompts)
        return self._samplings.start(request.step, _encode(request), rows)

    def forward(self, request: wire.Forward) -> wire.Scored:
        return self.result(self.submit(request, wire.Scored))

    def forward_backward(self, request: wire.ForwardBackward) -> wire.Scored:
        return self.result(self.submit(request, wire.Scored))

    def optim_step(self, request: wire.OptimStep) -> wire.Stepped:
        stepped = self.result(self.submit(request, wire.Stepped))
        self.version = stepped.version
        return stepped

    def save(self, folder: Path, with_optimizer: bool = True, step: int | None = None) -> None:
        """Write the adapter into `folder`, by default with its optimiser's state. `Save` describes `step`."""
        self.result(self.submit(wire.Save(with_optimizer=with_optimizer, step=step), wire.Stored))
        folder.mkdir(parents=True, exist_ok=True)
        for name in CHECKPOINT_FILES if with_optimizer else ADAPTER_FILES:
            self._fetch_file(name, folder / name)

    def load(self, folder: Path, with_optimizer: bool = True) -> None:
        """Continue from what `save` wrote."""
        self._send_files(folder, CHECKPOINT_FILES if with_optimizer else ADAPTER_FILES)
        self.version = self.result(self.submit(wire.Load(with_optimizer=with_optimizer), wire.Stored)).version

    def submit(self, operation: wire.Operation, result_type: type[Result]) -> Future[Result]:
        """Queue an operation, which starts once the earlier ones have ended. Pass what this returns to `result`."""
        return cast(Future[Result], self._sender.submit(self._run, operation))

    def result(self, future: Future[Result]) -> Result:
        """Wait for an operation or a sampling's row, and return its result or raise its failure."""
        try:
            while not wait([future], timeout=1).done:
                self._on_progress()
        except BaseException:
            self.abandon()
            raise
        return future.result()

    def abandon(self) -> None:
        """Give up every operation and sampling that has not ended, and wait until the pool has let go of them."""
        self._abandoning.set()
        operations_ended = self._sender.submit(self._abandoning.clear)
        self.abandon_samplings()
        operations_ended.result()

    def abandon_samplings(self) -> None:
        """Like `abandon`, but leave the operations alone. Rows that have no answer fail with `PoolAbandonedError`."""
        self._samplings.abandon()

    def pop_sampling_seconds(self, step: int) -> float:
        """Return the pool's time for the samplings with this `Sample.step`, since it was last asked for."""
        return self._samplings.pop_seconds(step)

    def pop_seconds(self, *operations: str) -> float:
        """Return the pool's time for these kinds of operation, since it was last asked for."""
        return sum(self._seconds_by_operation.pop(operation, 0.0) for operation in operations)

    def _run(self, operation: wire.Operation) -> object:
        if self._abandoning.is_set():
            return None
        content = _encode(operation)
        self._number += 1
        path = f"/operations/{self._number}"
        status = self._status("PUT", path, content)
        while not (status.result or status.failure):
            status = self._status("DELETE" if self._abandoning.is_set() else "GET", path)
        self._seconds_by_operation[operation.operation] += status.seconds - self.operation_seconds
        self.operation_seconds = status.seconds
        if status.failure:
            raise _exception(status.failure)
        return status.result

    def _status(self, method: str, path: str, content: bytes | None = None) -> wire.OperationStatus:
        status = wire.OperationStatus.model_validate_json(_send(self._http, method, path, content))
        if status.stopping:
            self._on_stopping()
        return status

    def _send_files(self, folder: Path, names: Sequence[str]) -> None:
        for name in names:

            def request(name: str = name) -> httpx.Response:
                with (folder / name).open("rb") as file:
                    return self._http.put(f"/files/{name}", content=file)

            _patiently(request)
            self._on_progress()

    def _fetch_file(self, name: str, path: Path) -> None:
        def request() -> httpx.Response:
            with self._http.stream("GET", f"/files/{name}") as response, path.open("wb") as file:
                file.writelines(response.iter_bytes() if response.is_success else [response.read()])
            return response

        _patiently(request)


def _connect(access: PoolAccess) -> httpx.Client:
    return httpx.Client(
        base_url=access.url,
        headers={"Authorization": f"Bearer {access.token}"},
        timeout=REQUEST_SECONDS,
        trust_env=False,
        verify=not access.url.startswith("http://"),  # loading certificates slows each start
    )


def _send(http: httpx.Client, method: str, path: str, content: bytes | None) -> bytes:
    return _patiently(lambda: http.request(method, path, content=content)).content


def _encode(request: wire.Wire) -> bytes:
    content = request.model_dump_json().encode()
    if len(content) > wire.MAX_OPERATION_BYTES:
        raise InvalidInputError(f"One sequence takes over {wire.MAX_OPERATION_BYTES // 2**20} MB. Shorten it.")
    return content


def _patiently(request: Callable[[], httpx.Response]) -> httpx.Response:
    """Send a request to the pool, and again after a network error. Every route is safe to repeat.

    If the pool is gone for good, the control plane ends this runner long before the patience runs out.
    """
    deadline = None
    while True:
        try:
            return request().raise_for_status()
        except httpx.TransportError:
            deadline = deadline or time.monotonic() + 2 * PATIENCE_SECONDS
            if time.monotonic() > deadline:
                raise
        time.sleep(0.5)


def _exception(failure: wire.Failure) -> Exception:
    """Return the exception that the same work would have raised in this process."""
    match failure.code:
        case "invalid_input":
            return InvalidInputError(failure.message, failure.param)
        case "does_not_fit":
            return DoesNotFitError(failure.message, failure.param)
        case "not_finite":
            return FloatingPointError(failure.message)
        case "out_of_memory":
            return PoolOutOfMemoryError(failure.message)
        case "invalid_adapter":
            return CannotLoadError(INVALID_ADAPTER, failure.message)
        case "abandoned":
            return PoolAbandonedError(failure.message)
    return PoolFailedError(failure.message)
