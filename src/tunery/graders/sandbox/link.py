"""The connection between the API and a sandbox in a pod, which carries messages that each start with their length."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress

POLL_SECONDS = 0.05
_LENGTH_BYTES = 4


class Link:
    """One end of a connection. While it waits it calls `check`, which may raise. A broken connection raises OSError."""

    def __init__(self, connection: socket.socket, check: Callable[[], None] = lambda: None) -> None:
        connection.settimeout(POLL_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._connection = connection
        self._check = check

    def send(self, message: bytes, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        unsent = memoryview(len(message).to_bytes(_LENGTH_BYTES) + message)
        while unsent:
            self._go_on_until(deadline)
            with suppress(TimeoutError):
                unsent = unsent[self._connection.send(unsent) :]

    def receive(self, max_bytes: int, seconds: float) -> bytes:
        deadline = time.monotonic() + seconds
        length = int.from_bytes(self._read(_LENGTH_BYTES, deadline))
        if length > max_bytes:
            raise ConnectionError("the message is too long")
        return self._read(length, deadline)

    def require_open(self) -> None:
        """Raise if the other end has closed the connection. This does not wait."""
        self._connection.setblocking(False)
        try:
            with suppress(BlockingIOError):
                if not self._connection.recv(1, socket.MSG_PEEK):
                    raise ConnectionError("the connection was closed")
        finally:
            self._connection.settimeout(POLL_SECONDS)

    def close(self) -> None:
        self._connection.close()

    def _read(self, length: int, deadline: float) -> bytes:
        content = bytearray()
        while len(content) < length:
            self._go_on_until(deadline)
            with suppress(TimeoutError):
                chunk = self._connection.recv(min(length - len(content), 2**20))
                if not chunk:
                    raise ConnectionError("the connection was closed")
                content += chunk
        return bytes(content)

    def _go_on_until(self, deadline: float) -> None:
        self._check()
        if time.monotonic() > deadline:
            raise TimeoutError("the other end fell silent")
