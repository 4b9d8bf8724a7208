"""Bounds the KV caches that all of a training pool's batches in progress hold together."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tunery.training_pool.turns import AbandonedError

# After this long a wait, a batch is no longer overtaken, and a much larger batch is asked to make room for it.
PATIENCE_SECONDS = 5.0


@dataclass(eq=False)
class _Request:
    tokens: int
    made_at: float
    overtook: bool = False  # whether it entered ahead of an overdue request


class CacheRoom:
    """Room for `tokens` tokens of KV cache. A holder reserves the most that its batches can come to hold."""

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._changed = threading.Condition()
        self._holders: list[_Request] = []
        self._waiting: list[_Request] = []  # the oldest first

    @contextmanager
    def holding(self, tokens: int, abandoned: threading.Event) -> Iterator["Reservation"]:
        """Wait for room, and keep it during the block.

        One sequence that is longer than the whole room waits until it is alone.
        """
        request = _Request(min(tokens, self._tokens), time.monotonic())
        with self._changed:
            self._waiting.append(request)
            try:
                while not self._may_enter(request):
                    if abandoned.is_set():
                        raise AbandonedError
                    self._changed.wait(0.5)
                request.overtook = bool(self._overdue_ahead_of(request))
                self._holders.append(request)
            finally:
                self._waiting.remove(request)
                self._changed.notify_all()
        try:
            yield Reservation(self, request)
        finally:
            with self._changed:
                self._holders.remove(request)
                self._changed.notify_all()

    @property
    def _free(self) -> int:
        return self._tokens - sum(holder.tokens for holder in self._holders)

    def _spare(self) -> int:
        with self._changed:
            return 0 if self._waiting else self._free

    def _resize(self, holder: _Request, tokens: int) -> bool:
        with self._changed:
            if tokens > holder.tokens + self._spare():
                return False
            holder.tokens = tokens
            self._changed.notify_all()
            return True

    def _may_enter(self, request: _Request) -> bool:
        """Return whether the request fits, and takes no room that an overdue request is waiting for."""
        if request.tokens > self._free:
            return False
        ahead = self._overdue_ahead_of(request)
        overtaking = request.tokens + sum(holder.tokens for holder in self._holders if holder.overtook)
        return not ahead or ahead[0].tokens + overtaking <= self._tokens

    def _overdue_ahead_of(self, request: _Request) -> list[_Request]:
        return list(filter(_is_overdue, self._waiting[: self._waiting.index(request)]))

    def _is_wanted(self, holder: _Request) -> bool:
        """Return whether this is the largest holder, and keeps out an overdue batch of at most half its size.

        Batches of about one size wait for each other to end instead, which repeats no work.
        """
        with self._changed:
            return holder is max(self._holders, key=lambda each: each.tokens) and any(
                _is_overdue(other) and 2 * other.tokens <= holder.tokens and not self._may_enter(other)
                for other in self._waiting
            )


@dataclass(frozen=True)
class Reservation:
    """The room that one holder has."""

    _room: CacheRoom
    _request: _Request

    def is_wanted(self) -> bool:
        """Return whether the room should be given up for now."""
        return self._room._is_wanted(self._request)

    def spare_tokens(self) -> int:
        """Return how far it could grow at once. It may not grow while anyone waits."""
        return self._room._spare()

    def resize(self, tokens: int) -> bool:
        """Hold this many tokens from now on, or return False if that would take more than is spare."""
        return self._room._resize(self._request, tokens)


def _is_overdue(request: _Request) -> bool:
    return time.monotonic() - request.made_at >= PATIENCE_SECONDS
