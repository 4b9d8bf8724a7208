"""The samplings that one runner has in flight, and the answers that it has yet to fetch."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from pydantic import ValidationError

from tunery.schemas import pool_operations as wire
from tunery.schemas.base import InvalidInputError, explain
from tunery.training_pool.meter import Account, Meter
from tunery.training_pool.openmp import release_workers
from tunery.training_pool.operations import Adapter
from tunery.training_pool.sampling.types import Sampling, rows_of
from tunery.training_pool.turns import AbandonedError


@dataclass
class _Size:
    bytes: int
    rows: int = 1  # until its request has been read


class SamplingsInFlight:
    """One adapter's samplings. Each counts against the limits until a reply has told the runner of its end.

    `on_end` is called as each ends, with its error if it has one, and returns the failure to tell the runner.
    """

    def __init__(
        self, adapter: Adapter, meter: Meter, on_end: Callable[[Exception | None], wire.Failure | None]
    ) -> None:
        self.number = 0  # of the latest sampling
        self._adapter = adapter
        self._meter = meter
        self._on_end = on_end
        self._starter = ThreadPoolExecutor(1)
        self._changed = threading.Condition()
        self._sizes: dict[int, _Size] = {}
        self._running: set[int] = set()
        self._abandoned = threading.Event()  # shared by the samplings that have started since it was last set
        self._answers: list[wire.AnsweredRow] = []
        self._ended: list[wire.EndedSampling] = []
        self._has_news: Future[None] = Future()
        self._reply_number = 0
        self._reply: wire.SamplingNews | None = None

    def start(self, number: int, body: bytes) -> bool:
        """Start the next sampling, unless it has been started. Return False if it is out of order or has no room."""
        with self._changed:
            if number == self.number + 1 and self._has_room(rows=1, size_bytes=len(body)):
                self.number = number
                self._sizes[number] = _Size(len(body))
                self._running.add(number)
                self._starter.submit(self._start, number, body, self._abandoned)
            return 0 < number <= self.number

    def abandon(self) -> None:
        """Abandon every sampling that has been started."""
        with self._changed:
            self._abandoned.set()
            self._abandoned = threading.Event()

    def close(self) -> None:
        """Wait until every sampling has ended. None may be started afterwards."""
        with self._changed:
            self._changed.wait_for(lambda: not self._running)
        self._starter.shutdown()

    def next_news(self, reply_number: int) -> Future[None] | None:
        """Return a future that is set once this reply would have news, or None if it is not the next reply."""
        with self._changed:
            return self._has_news if reply_number == self._reply_number + 1 else None

    def reply(self, number: int, stopping: bool) -> wire.SamplingNews | None:
        """Return all that has happened since the last reply, or that reply again. Return None if it is out of order."""
        with self._changed:
            if number == self._reply_number + 1:
                seconds = self._meter.pop_sampling_seconds(self._adapter.ticket.adapter_id)
                self._reply = wire.SamplingNews(
                    answers=self._answers, ended=self._ended, seconds=seconds, stopping=stopping
                )
                self._reply_number = number
                for ended in self._ended:
                    del self._sizes[ended.sampling]
                self._answers = []
                self._ended = []
                self._has_news = Future()
            return self._reply if number == self._reply_number else None

    def _has_room(self, rows: int, size_bytes: int) -> bool:
        sizes = self._sizes.values()
        return wire.fits_in_flight(
            rows + sum(size.rows for size in sizes), size_bytes + sum(size.bytes for size in sizes)
        )

    def _start(self, number: int, body: bytes, abandoned: threading.Event) -> None:
        end = partial(self._end, number)
        try:
            if abandoned.is_set():
                raise AbandonedError
            request = _read(body)
            rows = rows_of(request)
            with self._changed:
                if not self._has_room(rows=len(rows) - 1, size_bytes=0):
                    raise InvalidInputError(f"An adapter may have {wire.MAX_ROWS_IN_FLIGHT} answers in flight at most.")
                self._sizes[number].rows = len(rows)
            account = Account(self._adapter.ticket.adapter_id, request.step)
            self._adapter.start_sampling(
                Sampling(request, rows, account, abandoned, partial(self._answer, number), end)
            )
        except Exception as error:
            end(error)
        finally:
            release_workers()

    def _answer(self, number: int, row: int, answer: wire.Answer) -> None:
        with self._changed:
            self._answers.append(wire.AnsweredRow(sampling=number, row=row, answer=answer))
            self._announce()

    def _end(self, number: int, error: Exception | None = None) -> None:
        failure = self._on_end(error)
        with self._changed:
            self._running.remove(number)
            self._ended.append(wire.EndedSampling(sampling=number, failure=failure))
            self._announce()
            self._changed.notify_all()

    def _announce(self) -> None:
        if not self._has_news.done():
            self._has_news.set_result(None)


def _read(body: bytes) -> wire.Sample:
    try:
        return wire.Sample.model_validate_json(body)
    except ValidationError as error:
        raise explain(error.errors()) from None
