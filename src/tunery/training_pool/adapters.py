"""The adapters that a training pool's replica holds, each with its numbered operations and its share of the time."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from tunery.schemas import pool_operations as wire
from tunery.schemas.attempts import PoolReport, Share
from tunery.schemas.base import explain
from tunery.schemas.pool_tickets import Ticket
from tunery.training_pool.failures import failure_of
from tunery.training_pool.openmp import release_workers
from tunery.training_pool.operations import Adapter, Pool, Result
from tunery.training_pool.residency import release_unused_memory
from tunery.training_pool.sampling.in_flight import SamplingsInFlight

IDLE_SECONDS = 60.0  # an adapter with no operation or sampling for this long is moved out of memory
_OPERATION: TypeAdapter[wire.Operation] = TypeAdapter(wire.Operation)


class Caller:
    """One runner's adapter, its latest operation and its samplings. Its operations run on a thread of its own."""

    def __init__(self, adapter: Adapter, samplings: SamplingsInFlight) -> None:
        self.adapter = adapter
        self.samplings = samplings
        self.thread = ThreadPoolExecutor(1)
        self.number = 0
        self.outcome: Future[Result | wire.Failure] | None = None
        self.saved_seconds = 0.0
        self.idle_since: float | None = None  # None while it has an operation, and once it is moved out

    @property
    def has_operation(self) -> bool:
        return bool(self.outcome and not self.outcome.done())


class Adapters:
    """All of a replica's adapters.

    `send_report` tells the control plane the shares at once. `on_broken` is called if the replica cannot go on.
    """

    def __init__(
        self, pool: Pool, folder: Path, send_report: Callable[[], None], on_broken: Callable[[Exception], None]
    ) -> None:
        self.stopping = False
        self._pool = pool
        self._folder = folder
        self._send_report = send_report
        self._on_broken = on_broken
        self._lock = threading.Lock()
        self._callers: dict[str, Caller] = {}
        self._dropped: deque[str] = deque(maxlen=1000)

    def caller(self, ticket: Ticket) -> Caller | None:
        """Return a ticket's caller, which its first request adds. Return None if its runner has ended."""
        adapter_id = ticket.adapter_id
        with self._lock:
            if adapter_id not in self._callers and adapter_id not in self._dropped:
                adapter = Adapter(self._pool, ticket, self._folder / adapter_id)
                samplings = SamplingsInFlight(adapter, self._pool.meter, partial(self._on_sampling_end, adapter_id))
                self._callers[adapter_id] = Caller(adapter, samplings)
            return self._callers.get(adapter_id)

    def start(self, caller: Caller, number: int, body: bytes) -> bool:
        """Start the caller's next operation, unless it has been started. Return False if it is out of order."""
        with self._lock:
            is_next = number == caller.number + 1 and not caller.has_operation
            if is_next and caller.adapter.ticket.adapter_id in self._callers:
                caller.number = number
                caller.idle_since = None
                caller.adapter.abandoned.clear()
                caller.outcome = caller.thread.submit(self._run, caller, body)
            return number == caller.number

    def start_sampling(self, caller: Caller, number: int, body: bytes) -> bool:
        """Start the caller's next sampling, unless it has been started. Return False if it is refused."""
        with self._lock:
            return caller.adapter.ticket.adapter_id in self._callers and caller.samplings.start(number, body)

    def status(self, caller: Caller) -> wire.OperationStatus:
        outcome = caller.outcome.result() if caller.outcome and caller.outcome.done() else None
        seconds = self._pool.meter.operation_seconds(caller.adapter.ticket.adapter_id)
        status = wire.OperationStatus(seconds=seconds, stopping=self.stopping)
        if isinstance(outcome, wire.Failure):
            status.failure = outcome
        else:
            status.result = outcome
        return status

    def report(self) -> PoolReport:
        with self._lock:
            saved = {adapter_id: caller.saved_seconds for adapter_id, caller in self._callers.items()}
        seconds, busy_seconds = self._pool.meter.read()
        shares = {each: Share(seconds=seconds.get(each, 0), saved_seconds=saved[each]) for each in saved}
        return PoolReport(shares=shares, busy_seconds=busy_seconds, stopping=self.stopping)

    def drop(self, adapter_ids: list[str]) -> None:
        """Abandon the work of runners that have ended, and free their adapters."""
        with self._lock:
            for adapter_id in self._callers.keys() & adapter_ids:
                caller = self._callers.pop(adapter_id)
                self._dropped.append(adapter_id)
                caller.adapter.abandoned.set()
                caller.samplings.abandon()
                caller.thread.submit(caller.samplings.close)
                caller.thread.submit(caller.adapter.drop)
                caller.thread.shutdown(wait=False)

    def move_out_idle(self, idle_seconds: float = IDLE_SECONDS) -> None:
        with self._lock:
            for caller in self._callers.values():
                if caller.idle_since is not None and time.monotonic() - caller.idle_since >= idle_seconds:
                    caller.idle_since = None
                    caller.thread.submit(caller.adapter.move_out)

    def _run(self, caller: Caller, body: bytes) -> Result | wire.Failure:
        try:
            try:
                operation = _OPERATION.validate_json(body)
            except ValidationError as error:
                raise explain(error.errors()) from None
            result = caller.adapter.run(operation)
            if isinstance(operation, wire.Save):  # committing the checkpoint bills the time up to here
                seconds = self._pool.meter.seconds_until(caller.adapter.ticket.adapter_id, operation.step)
                caller.saved_seconds = max(caller.saved_seconds, seconds)
                self._send_report()
            return result
        except Exception as error:
            failure = failure_of(error)
            if not failure:
                self._on_broken(error)
                raise
        finally:
            release_workers()
            caller.idle_since = time.monotonic()
        if failure.code == "out_of_memory":  # only now has the traceback let go of the operation's tensors
            release_unused_memory()
        return failure

    def _on_sampling_end(self, adapter_id: str, error: Exception | None) -> wire.Failure | None:
        """Note that the adapter was in use just now, and return the failure that a sampling's error amounts to."""
        with self._lock:
            caller = self._callers.get(adapter_id)
            if caller and not caller.has_operation:
                caller.idle_since = time.monotonic()
        if not error:
            return None
        failure = failure_of(error)
        if not failure:
            self._on_broken(error)
            return wire.Failure(code="internal_error", message="The training pool's replica has failed.")
        # The traceback holds tensors. Many samplings can end with one error, and only the first needs to free them.
        if failure.code == "out_of_memory" and error.__traceback__:
            error.__traceback__ = None
            release_unused_memory()
        return failure
