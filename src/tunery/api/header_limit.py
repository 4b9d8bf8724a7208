"""Limits the size of a request's head, which is its request line and its headers.

uvicorn's HTTP parser would buffer a head of any size, and does so before the request's key can be checked.
"""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 1024


class HeaderLimitProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, changed to answer 400 to a head that is longer than `MAX_HEAD_BYTES`."""

    _buffered_bytes = 0  # received since the last chunk of a body, or since the previous request ended

    def data_received(self, data: bytes) -> None:
        self._buffered_bytes += len(data)
        super().data_received(data)
        if self._buffered_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"A request's line and headers may have at most {MAX_HEAD_BYTES // 1024} kB.")

    def on_headers_complete(self) -> None:
        """Refuse a long head that arrived in one piece, which `data_received` would notice only after parsing it."""
        if (
            self._buffered_bytes > MAX_HEAD_BYTES
            and len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > MAX_HEAD_BYTES
        ):
            raise ValueError  # uvicorn answers any error in its parser with 400
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._buffered_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._buffered_bytes = 0
        super().on_message_complete()
