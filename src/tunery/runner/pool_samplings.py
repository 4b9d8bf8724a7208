"""Sends an adapter's samplings to its training pool, and sets each row's future as its answer comes back.

One thread sends and one receives, however many samplings are in flight. Each ends when it has nothing left to do.
"""

import heapq
import itertools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

from tunery.schemas import pool_operations as wire

Send = Callable[[str, str, bytes | None], bytes]  # takes a method, a path and a body, and returns the reply's body


@dataclass(order=True)
class _Sampling:
    step: int
    arrival: int
    body: bytes = field(compare=False)
    futures: list[Future[wire.Answer]] = field(compare=False)


class PoolSamplings:
    """An adapter's samplings. Those that the pool has no room for wait here, the earliest step first.

    `connect` opens a connection to the pool. `error_for` turns a failure into the exception that its rows' futures get.
    Any thread may call the methods.
    """

    def __init__(
        self,
        connect: Callable[[], Send],
        error_for: Callable[[wire.Failure], Exception],
        on_stopping: Callable[[], None],
    ) -> None:
        self.seconds = 0.0  # the pool's time for all of them so far
        # Threads that share httpx's connections can close one that another is using, so each has its own.
        self._send = connect()
        self._fetch = connect()
        self._error_for = error_for
        self._on_stopping = on_stopping
        self._changed = threading.Condition()
        self._sending = threading.Lock()  # held while a sampling or an abandonment is on its way
        self._arrivals = itertools.count()
        self._queue: list[_Sampling] = []  # a heap
        self._sent: dict[int, _Sampling] = {}  # by number
        self._rows_sent = self._bytes_sent = 0
        self._number = self._reply_number = 0
        self._is_sending = self._is_receiving = False
        self._seconds_by_step: dict[int, float] = {}
        self._lost: Exception | None = None  # once a request has failed for good, no sampling can succeed

    def start(self, step: int, body: bytes, rows: int) -> list[Future[wire.Answer]]:
        futures: list[Future[wire.Answer]] = [Future() for _ in range(rows)]
        for future in futures:
            future.set_running_or_notify_cancel()  # the pool would not hear of a row that was cancelled
        with self._changed:
            heapq.heappush(self._queue, _Sampling(step, next(self._arrivals), body, futures))
            self._changed.notify_all()
            if not self._is_sending:
                self._is_sending = True
                threading.Thread(target=self._send_all, daemon=True).start()
        return list(futures)

    def abandon(self) -> None:
        """Fail every sampling that has not ended, and wait until the pool has let go of them."""
        with self._sending:
            with self._changed:
                unsent = self._pop_queue()
                numbers = set(self._sent)
            if numbers:
                self._request("DELETE", f"/samplings/{self._number}")
        _fail(unsent, self._error_for(wire.ABANDONED))
        with self._changed:
            self._changed.wait_for(lambda: numbers.isdisjoint(self._sent))

    def pop_seconds(self, step: int) -> float:
        with self._changed:
            return self._seconds_by_step.pop(step, 0.0)

    def _send_all(self) -> None:
        while self._wait_for_room():
            with self._sending:
                with self._changed:
                    if not (self._queue and self._has_room()):  # it was abandoned or overtaken
                        continue
                    sampling = heapq.heappop(self._queue)
                    self._add_sent(sampling)
                self._request("PUT", f"/samplings/{self._number}", sampling.body)

    def _wait_for_room(self) -> bool:
        """Wait until the pool has room for the next sampling. Return False if there is none left to send."""
        with self._changed:
            self._changed.wait_for(lambda: not self._queue or self._has_room())
            self._is_sending = bool(self._queue)
            return self._is_sending

    def _has_room(self) -> bool:
        first = self._queue[0]
        return wire.fits_in_flight(self._rows_sent + len(first.futures), self._bytes_sent + len(first.body))

    def _add_sent(self, sampling: _Sampling) -> None:
        self._number += 1
        self._sent[self._number] = sampling
        self._rows_sent += len(sampling.futures)
        self._bytes_sent += len(sampling.body)
        if not self._is_receiving:
            self._is_receiving = True
            threading.Thread(target=self._receive_all, daemon=True).start()

    def _remove_sent(self, number: int) -> None:
        with self._changed:
            sampling = self._sent.pop(number)
            self._rows_sent -= len(sampling.futures)
            self._bytes_sent -= len(sampling.body)
            self._changed.notify_all()

    def _pop_queue(self) -> list[_Sampling]:
        queue = self._queue
        self._queue = []
        self._changed.notify_all()
        return queue

    def _request(self, method: str, path: str, body: bytes | None = None) -> None:
        """Send a request. If the pool is lost or refuses it, the receiving thread fails every sampling."""
        try:
            self._send(method, path, body)
        except Exception as error:
            self._lost = error

    def _receive_all(self) -> None:
        while self._expects_news():
            try:
                if self._lost:
                    raise self._lost
                reply = self._fetch("GET", f"/answers/{self._reply_number + 1}", None)
                self._reply_number += 1
                self._take(wire.SamplingNews.model_validate_json(reply))
            except Exception as error:
                self._lost = error
                with self._changed:
                    sent = dict(self._sent)
                    unsent = self._pop_queue()
                _fail([*sent.values(), *unsent], error)
                for number in sent:
                    self._remove_sent(number)

    def _expects_news(self) -> bool:
        with self._changed:
            self._is_receiving = bool(self._sent)
            return self._is_receiving

    def _take(self, news: wire.SamplingNews) -> None:
        if news.stopping:
            self._on_stopping()
        with self._changed:  # before the answers, so that whoever waits for those finds their time
            self.seconds += sum(news.seconds.values())
            for step, seconds in news.seconds.items():
                self._seconds_by_step[step] = self._seconds_by_step.get(step, 0) + seconds
            while len(self._seconds_by_step) > wire.KEPT_STEPS:
                del self._seconds_by_step[next(iter(self._seconds_by_step))]
        for row in news.answers:
            self._sent[row.sampling].futures[row.row].set_result(row.answer)
        for ended in news.ended:
            if ended.failure:
                _fail([self._sent[ended.sampling]], self._error_for(ended.failure))
            self._remove_sent(ended.sampling)


def _fail(samplings: Iterable[_Sampling], error: Exception) -> None:
    for sampling in samplings:
        for future in sampling.futures:
            if not future.done():
                future.set_exception(error)
