"""The leader's client of each of its replica's vLLM servers, on its own node or behind another node's relay."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
from pydantic_core import to_json

from tunery.engine.faults import printable
from tunery.schemas.base import InvalidInputError
from tunery.training_pool.vllm.relay import ADAPTER_FILES

REPLY_SECONDS = 1800  # with a second more for each token of an answer. After that, vLLM is taken to be hung
HEALTH_SECONDS = 120  # a server that is silent for this long is lost, as when its node has vanished
# vLLM samples from NaN without complaint, and then fails with these words to write the logprobs as JSON.
_NAN_REFUSAL = "Out of range float values are not JSON compliant"
_LOST = "The training pool's vLLM has stopped answering."


class RequestFailedError(Exception):
    """vLLM failed on one request, and still works."""


@dataclass(frozen=True, eq=False)
class Server:
    """Where the leader reaches one vLLM server."""

    url: str
    headers: dict[str, str]
    relay_url: str | None = None  # where its adapters' files are sent, if it is on another node


class Client:
    """Sends requests to any server. `ConnectionError` means that it is lost, and any other error that it is not.

    It must be made and used in one event loop.
    """

    def __init__(self) -> None:
        # A connection is never used again, so any error of the network means that vLLM has failed.
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True))

    async def close(self) -> None:
        await self._session.close()

    async def require_health(self, server: Server) -> None:
        status, _ = await self._request(server, "GET", f"{server.url}/health", HEALTH_SECONDS)
        if status != 200:
            raise ConnectionError(_LOST)

    async def post(self, server: Server, route: str, body: dict[str, Any]) -> bytes:
        """Return vLLM's reply."""
        seconds = REPLY_SECONDS + body.get("max_tokens", 0)
        data = aiohttp.BytesPayload(to_json(body), content_type="application/json")
        status, reply = await self._request(server, "POST", f"{server.url}/v1/{route}", seconds, data)
        if status == 200:
            return reply
        await self.require_health(server)
        text = printable(reply.decode(errors="replace"))
        if _NAN_REFUSAL in text:
            raise FloatingPointError("the model's output is not a number")
        if status == 400 and route == "completions":
            raise InvalidInputError(f"The training pool's vLLM refused to sample: {text:.500}")
        raise RequestFailedError(f"vLLM answered {route} with {status}: {text:.500}")

    async def send_files(self, server: Server, folder: Path) -> None:
        """Copy an adapter to the server's node."""
        for name in ADAPTER_FILES:
            status, reply = 0, b"The connection was closed."
            # A relay that refuses a file may close the connection before its reply has been read.
            with (folder / name).open("rb") as file, suppress(ConnectionError):
                url = f"{server.relay_url}/adapters/{folder.name}/{name}"
                status, reply = await self._request(server, "PUT", url, REPLY_SECONDS, file)
            if status != 200:
                await self.require_health(server)
                raise RequestFailedError(f"A samplers' node refused an adapter: {reply.decode(errors='replace'):.500}")

    async def remove_files(self, server: Server, name: str) -> None:
        await self._request(server, "DELETE", f"{server.relay_url}/adapters/{name}", REPLY_SECONDS)

    async def _request(
        self, server: Server, method: str, url: str, seconds: float, data: object = None
    ) -> tuple[int, bytes]:
        if self._session.closed:
            raise ConnectionError(_LOST)
        timeout = aiohttp.ClientTimeout(total=seconds)
        try:
            async with self._session.request(method, url, data=data, headers=server.headers, timeout=timeout) as reply:
                return reply.status, await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ConnectionError(_LOST) from error
