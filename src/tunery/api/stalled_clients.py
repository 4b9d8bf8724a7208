"""Drops a client that has stopped reading its reply, on any route.

uvicorn would keep the unsent part for as long as the client kept the connection open.
"""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

STALLED_SECONDS = 60


class StalledClientProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, changed to abort a connection whose full buffer has not shrunk in `STALLED_SECONDS`."""

    _stall_check: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_later()

    def resume_writing(self) -> None:
        self._cancel_check()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_check()
        super().connection_lost(exc)

    def _check_later(self) -> None:
        self._stall_check = self.loop.call_later(STALLED_SECONDS, self._check, self.transport.get_write_buffer_size())

    def _check(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() < unsent_before:
            self._check_later()
        else:
            self.transport.abort()  # `close` would wait for the buffer to be sent

    def _cancel_check(self) -> None:
        if self._stall_check:
            self._stall_check.cancel()
