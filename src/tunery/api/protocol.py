"""uvicorn's HTTP, with a limit on a request's head. Its parser would keep one of any size, before a key is seen."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 1024


class BoundedProtocol(HttpToolsProtocol):
    _held = 0  # bytes since the last part of a body, or the end of a request

    def data_received(self, data: bytes) -> None:
        self._held += len(data)
        super().data_received(data)
        if self._held > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"A request's line and headers may have {MAX_HEAD_BYTES // 1024} kB.")

    def on_headers_complete(self) -> None:
        """A head that arrived in one piece has not been seen to be long yet."""
        if (
            self._held > MAX_HEAD_BYTES
            and len(self.url) + sum(len(a) + len(b) for a, b in self.headers) > MAX_HEAD_BYTES
        ):
            raise ValueError  # which is answered with 400
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._held = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._held = 0
        super().on_message_complete()
