"""Plays many episodes in one environment, each on a thread of its own and at its own pace."""

import heapq
import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from tunery.environments.episodes import AnyEpisode, ModelTurn, play
from tunery.environments.types import Environment

Result = TypeVar("Result")

CLOSE_SECONDS = 3.0  # how long closing waits for the running episodes to tell the environment that they are over
FULL_SECONDS = 2.0  # how long after an environment was full it may be tried with one more episode
# A job has a player for each of its tasks. Each can always have one thread, and they share these.
_further_threads = threading.Semaphore(1024)


@dataclass(order=True)
class _Entry:
    """An episode that has not ended. `run` plays it, and returns False if the environment has no room for it."""

    step: int
    number: int
    run: Callable[[], bool] = field(compare=False)
    future: Future[Any] = field(compare=False)


class Player:
    """Keeps as many episodes running as the environment has room for. The others wait, the earliest step's first.

    A running episode never waits for one that has not started, so any number can be queued. It is thread-safe.
    """

    def __init__(self, environment: Environment, on_progress: Callable[[], None] = lambda: None) -> None:
        self._environment = environment
        self._on_progress = on_progress
        self._numbers = itertools.count()
        self._changed = threading.Condition()  # it guards all that follows
        self._queue: list[_Entry] = []  # a heap
        self._running: dict[int, _Entry] = {}
        self._threads = 0
        self._room = environment.episodes_at_once
        self._full_at = 0.0
        self._closed = False

    def start(
        self,
        episode: AnyEpisode,
        next_turn: Callable[[AnyEpisode], ModelTurn | None],
        result: Callable[[AnyEpisode], Result],
        step: int = 0,
    ) -> Future[Result]:
        """Queue an episode for `episodes.play`. The future gets what `result` makes of it once it has ended."""
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()

        def run() -> bool:
            if not play(self._environment, episode, partial(self._unless_closed, next_turn), self._on_progress):
                return False
            _settle(future.set_result, result(episode))
            return True

        with self._changed:
            if self._closed:
                raise CancelledError
            heapq.heappush(self._queue, _Entry(step, next(self._numbers), run, future))
            self._add_thread()
        return future

    def close(self) -> None:
        """Fail the futures of the episodes that have not ended with CancelledError, and play no further turn."""
        with self._changed:
            self._closed = True
            abandoned = [*self._running.values(), *self._queue]
            self._queue.clear()
        for entry in abandoned:
            _settle(entry.future.set_exception, CancelledError())
        with self._changed:
            self._changed.wait_for(lambda: not self._threads, CLOSE_SECONDS)

    def _unless_closed(
        self, next_turn: Callable[[AnyEpisode], ModelTurn | None], episode: AnyEpisode
    ) -> ModelTurn | None:
        if self._closed:
            raise CancelledError
        return next_turn(episode)

    def _add_thread(self) -> None:
        """Start a thread if a queued episode has none, and there is room."""
        is_needed = self._threads < min(self._room, len(self._running) + len(self._queue))
        if is_needed and (not self._threads or _further_threads.acquire(blocking=False)):
            try:
                threading.Thread(target=self._work, name="episode", daemon=True).start()
            except RuntimeError:  # the machine allows no more threads, so those that there are play on
                if not self._threads:
                    raise
                _further_threads.release()
            else:
                self._threads += 1

    def _work(self) -> None:
        while entry := self._take():
            had_room = True
            try:
                had_room = entry.run()
            except Exception as error:
                _settle(entry.future.set_exception, error)
            self._put_down(entry, had_room)

    def _take(self) -> _Entry | None:
        """Return the next episode to play, or None if this thread is to end."""
        with self._changed:
            if self._queue and self._threads <= self._room:
                entry = heapq.heappop(self._queue)
                self._running[entry.number] = entry
                self._add_thread()
                return entry
            self._threads -= 1
            if self._threads:
                _further_threads.release()
            else:
                self._room = self._environment.episodes_at_once
            self._changed.notify_all()
            return None

    def _put_down(self, entry: _Entry, had_room: bool) -> None:
        """Queue an episode again if it found no room, and correct how many may run at once."""
        with self._changed:
            del self._running[entry.number]
            if not had_room and not self._closed:
                heapq.heappush(self._queue, entry)
                self._room = max(1, min(self._room, self._threads - 1))
                self._full_at = time.monotonic()
            elif time.monotonic() - self._full_at > FULL_SECONDS:
                self._room = min(self._room + 1, self._environment.episodes_at_once)


def _settle(setter: Callable[[Any], None], value: object) -> None:
    """Set a future's result or exception, unless it has one: an episode can end while its player closes."""
    with suppress(InvalidStateError):
        setter(value)
