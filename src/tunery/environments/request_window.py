"""Limits the requests that an HTTP environment has at once, so that slow ones hold up no others."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

MAX_REQUESTS = 64
MAX_IN_LINE = 8


class RequestWindow:
    """Allows `MAX_REQUESTS` at once, of which only `MAX_IN_LINE` may have been sent since the newest answered one.

    A service that answers one request at a time thus never has a long line, which would count as the calls' own time.
    A request that a later one has overtaken is not in any line: it is only slow.
    """

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._entering = threading.Lock()  # so that an answer wakes only the request that has waited longest
        self._changed = threading.Condition()  # it guards all that follows
        self._unanswered = 0
        self._in_line: list[int] = []

    @contextmanager
    def place(self) -> Iterator[None]:
        """Wait until there is room for a request, which the block then sends."""
        with self._entering, self._changed:
            self._changed.wait_for(lambda: self._unanswered < MAX_REQUESTS and len(self._in_line) < MAX_IN_LINE)
            number = next(self._numbers)
            self._unanswered += 1
            self._in_line.append(number)
        try:
            yield
        finally:
            with self._changed:
                self._unanswered -= 1
                self._in_line = [other for other in self._in_line if other > number]
                self._changed.notify()
