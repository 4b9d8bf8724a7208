"""What a job's grader workers share: the runner's cores, and the limit on calls to judges and services."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Protocol

from tunery.graders.remote import CALLS_AT_ONCE
from tunery.schemas.calls import Call, CallReply

LOOK_SECONDS = 0.05  # how often a limit is looked at again by whoever waits for it
_SPARE_CORES = 0.5  # so that code which mostly waits can run beside code that takes every core


class GradingStoppedError(Exception):
    """The job is ending, so this grading was given up."""


class UsesCores(Protocol):
    @property
    def cores_used(self) -> float: ...


class Cores:
    """Gives sandboxes turns, so that no more of them compute at once than there are cores.

    A grader's time limit is in real time, and starts with its turn. Other workers therefore cannot make it run out.
    """

    def __init__(self, count: float) -> None:
        self.used_seconds = 0.0  # the cores' time that turns have taken, divided by the number of cores
        self._count = count
        self._changed = threading.Condition()
        self._waiting: deque[UsesCores] = deque()
        self._running: list[UsesCores] = []

    def has_room(self, cores: float, beside: Iterable[UsesCores]) -> bool:
        """Return whether a sandbox that uses so many cores may run beside these."""
        in_use = sum(sandbox.cores_used for sandbox in beside)
        return in_use < _SPARE_CORES or in_use + cores <= self._count + _SPARE_CORES

    @contextmanager
    def turn(self, sandbox: UsesCores) -> Iterator[None]:
        with self._changed:
            self._waiting.append(sandbox)
            # A running sandbox may turn out to be waiting, which nothing announces.
            while not (self._waiting[0] is sandbox and self.has_room(sandbox.cores_used, self._running)):
                self._changed.wait(LOOK_SECONDS)
            self._running.append(self._waiting.popleft())
            self._changed.notify_all()
        began = time.monotonic()
        try:
            yield
        finally:
            with self._changed:
                self._running.remove(sandbox)
                self.used_seconds += (time.monotonic() - began) * min(1, sandbox.cores_used / self._count)
                self._changed.notify_all()


class Calls:
    """Sends the graders' calls, `CALLS_AT_ONCE` at a time for the whole job. `send` takes a call and its step."""

    def __init__(self, send: Callable[[Call, int], CallReply]) -> None:
        self.used_seconds = 0.0  # the time that calls have taken, divided by how many may run at once
        self._send = send
        self._senders = ThreadPoolExecutor(CALLS_AT_ONCE, thread_name_prefix="grader-call")
        self._lock = threading.Lock()
        self._unanswered = 0
        self._closed: Future[CallReply] = Future()

    @property
    def has_room(self) -> bool:
        """Whether another call would be sent at once."""
        return self._unanswered < CALLS_AT_ONCE

    def call(self, call: Call, step: int) -> CallReply:
        """Return the call's reply, or raise `GradingStoppedError` as soon as this object is closed."""
        with self._lock:
            if self._closed.done():
                raise GradingStoppedError
            self._unanswered += 1
            reply = self._senders.submit(self._timed, call, step)
        wait([reply, self._closed], return_when=FIRST_COMPLETED)
        return (self._closed if self._closed.done() else reply).result()

    def close(self) -> None:
        """Send no more calls. One that has been sent is not awaited: the control plane drops it with the attempt."""
        with self._lock:
            if not self._closed.done():
                self._closed.set_exception(GradingStoppedError())
            self._senders.shutdown(wait=False, cancel_futures=True)

    def _timed(self, call: Call, step: int) -> CallReply:
        began = time.monotonic()
        try:
            return self._send(call, step)
        finally:
            with self._lock:
                self._unanswered -= 1
                self.used_seconds += (time.monotonic() - began) / CALLS_AT_ONCE
