"""Lets a gateway stop a request whose client has left, without losing count of the prompts that were being prefilled.

Closing the connection stops everything, but a prompt's tokens are reported only with its first output token. So a
gateway first abandons a request with several prompts. The engine then stops all of its work but the prefills that have
begun, and stops each of those at its first token.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from aiohttp import web

from tunery.schemas.attempts import ABANDON_PATH, REQUEST_HEADER

Stop = Callable[[], Awaitable[int]]  # abandons one request, and returns how many of its prompts had begun


class Abandonable:
    """The requests in progress that a gateway may abandon, by the names that it gave them."""

    def __init__(self) -> None:
        self._stops: dict[str, Stop] = {}

    def route(self) -> web.RouteDef:
        return web.post(ABANDON_PATH, self._abandon)

    @contextmanager
    def offering(self, request: web.Request, stop: Stop) -> Iterator[None]:
        """Call `stop` if the request is abandoned within the block."""
        name = request.headers.get(REQUEST_HEADER, "")
        if name:
            self._stops[name] = stop
        try:
            yield
        finally:
            self._stops.pop(name, None)

    async def _abandon(self, request: web.Request) -> web.Response:
        """Reply with how many prompts had begun, or with null if the request has already ended."""
        stop = self._stops.get(request.headers.get(REQUEST_HEADER, ""))
        return web.json_response({"prompts_begun": await stop() if stop else None})
