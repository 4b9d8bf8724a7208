"""Times how long a job has anything being sampled on its training pool."""

import threading
import time
from concurrent.futures import CancelledError, Future

from tunery.runner.pool_client import PoolClient
from tunery.schemas import pool_operations as wire


class TimedPool:
    """The way to the pool for all of a job's samplings, from any thread."""

    def __init__(self, pool: PoolClient) -> None:
        self._pool = pool
        self._starting = threading.Lock()  # so that no sampling starts after `close` has abandoned the others
        self._closed = False
        self._counting = threading.Lock()
        self._unanswered = 0
        self._busy_seconds = 0.0
        self._counted_to = 0.0

    @property
    def busy_seconds(self) -> float:
        """The time so far in which any answer was being sampled, or was waiting for its turn on the pool."""
        return self._count(0)

    def sample(self, request: wire.Sample) -> list[Future[wire.Answer]]:
        with self._starting:
            if self._closed:
                raise CancelledError
            answers = self._pool.sample(request)
            self._count(len(answers))
        for answer in answers:
            answer.add_done_callback(lambda _: self._count(-1))
        return answers

    def close(self) -> None:
        """Abandon the samplings that have not ended, and refuse any more."""
        with self._starting:
            self._closed = True
        if self._unanswered:
            self._pool.abandon()

    def _count(self, change: int) -> float:
        """Change the number of answers that are awaited, and return `busy_seconds`."""
        with self._counting:
            now = time.monotonic()
            self._busy_seconds += now - self._counted_to if self._unanswered else 0
            self._counted_to = now
            self._unanswered += change
            return self._busy_seconds
