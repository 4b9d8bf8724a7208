"""Runs the slow work that tenants ask of the API, such as trying a grader, on threads of its own and in fair turns.

A thread cannot be stopped from outside. So whatever waits or loops for long calls `current().check()`, which raises
once the client has left or the deadline has passed.
"""

import contextvars
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from tunery.core.errors import ApiError
from tunery.graders.sandbox.priority import lower_priority

T = TypeVar("T")

MAX_AT_ONCE = 16
MAX_AT_ONCE_PER_TENANT = 4
# A little under the ten minutes after which clients give up.
MAX_SECONDS = 540
# Work that has gone on for this long is not a quick try, and its processes give way to everything else.
FOREGROUND_SECONDS = 1.0
POLL_SECONDS = 0.05
# How long a loop keeps the interpreter's lock. By itself Python would keep other threads waiting ten times as long.
SLICE_SECONDS = 0.0005


def client_left() -> ApiError:
    """Return the error that ends work which nobody is waiting for. Only the log and the metrics show it."""
    return ApiError(499, "The client left before the reply was ready.")


@dataclass(eq=False)
class Work:
    """One request's slow work."""

    tenant_id: str
    advice: str = ""  # what to do if the work takes too long
    deadline: float = math.inf
    foreground_until: float = math.inf
    abandoned: bool = False  # whether the client has left

    @property
    def in_background(self) -> bool:
        """Whether the work's processes should have a low priority."""
        return time.monotonic() > self.foreground_until

    def check(self) -> None:
        """Raise if the work must stop."""
        if self.abandoned:
            raise client_left()
        if time.monotonic() > self.deadline:
            raise ApiError(400, f"This took more than {MAX_SECONDS} seconds. {self.advice}", "grader", "timeout")

    def watch(self, pid: int) -> None:
        """Look after a process of this work's: raise if the work must stop, and lower its priority when that is due."""
        self.check()
        if self.in_background:
            lower_priority(pid)

    def wait_for(self, future: Future[T]) -> T:
        """Return the future's result. If the work must stop first, cancel the future and raise."""
        try:
            while not wait([future], POLL_SECONDS).done:
                self.check()
        finally:
            future.cancel()
        return future.result()


_current = contextvars.ContextVar[Work]("slow_work")


def current() -> Work:
    """Return the work that this thread is doing. Outside a request, that is work which never has to stop."""
    return _current.get(Work(""))


@contextmanager
def giving_up_after(seconds: float) -> Iterator[None]:
    """End the block without an error if it runs for this long. That suits work whose result is not essential."""
    work = current()
    deadline = work.deadline
    work.deadline = min(deadline, time.monotonic() + seconds)
    try:
        yield
    except ApiError:
        if time.monotonic() <= work.deadline:
            raise
    finally:
        work.deadline = deadline


def paced(items: Iterable[T]) -> Iterator[T]:
    """Yield the items, for a long loop. Between them, let other threads run, and raise if the work must stop."""
    work = current()
    pause_at = 0.0
    for item in items:
        if time.monotonic() > pause_at:
            work.check()
            time.sleep(0)
            pause_at = time.monotonic() + SLICE_SECONDS
        yield item


class SlowWork:
    """Decides whose work runs, and gives each piece a thread. A server has one.

    A tenant gets another place only while it holds fewer than are free. So a few busy tenants never fill the server,
    and a tenant with nothing running takes any free place.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: Counter[str] = Counter()
        self._waiting: dict[Work, Callable[[], None]] = {}  # with what starts each, oldest first

    def submit(self, work: Work, function: Callable[[], T]) -> Future[T]:
        """Run the function in the tenant's turn, or raise 429 if the tenant has too much running and waiting."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()  # only `abandon` ends work early
        work.deadline = time.monotonic() + MAX_SECONDS
        run = partial(contextvars.copy_context().run, self._run, work, function, future)
        with self._lock:
            waiting = sum(other.tenant_id == work.tenant_id for other in self._waiting)
            if self._running[work.tenant_id] + waiting >= MAX_AT_ONCE_PER_TENANT:
                message = f"You have {MAX_AT_ONCE_PER_TENANT} graders, estimates or previews in progress"
                raise ApiError(429, f"{message}, which is the limit. Try again shortly.", retry_after=1)
            self._waiting[work] = threading.Thread(target=run, name="slow-work", daemon=True).start
            self._start_turns()
        return future

    def abandon(self, work: Work) -> None:
        """Have the work stop at its next check."""
        work.abandoned = True
        with self._lock:
            if work in self._waiting:
                self._start(work)  # it needs no turn, since it ends at its first check

    def _start_turns(self) -> None:
        """Start as much as may run, first that of the tenants with the least running."""
        while self._waiting:
            work = min(self._waiting, key=lambda work: self._running[work.tenant_id])
            if self._running[work.tenant_id] >= MAX_AT_ONCE - self._running.total():
                return
            self._start(work)

    def _start(self, work: Work) -> None:
        # A tenant has one piece of work in the foreground at most, however many it sends at once.
        work.foreground_until = 0 if self._running[work.tenant_id] else time.monotonic() + FOREGROUND_SECONDS
        self._waiting.pop(work)()
        self._running[work.tenant_id] += 1

    def _run(self, work: Work, function: Callable[[], Any], future: Future[Any]) -> None:
        _current.set(work)
        try:
            work.check()
            settle = partial(future.set_result, function())
        except BaseException as error:
            settle = partial(future.set_exception, error)
        with self._lock:  # the place is freed before the reply is sent, so that the client's next request finds it
            self._running -= Counter([work.tenant_id])  # subtracting a Counter also drops the entries that reach zero
            self._start_turns()
        settle()
