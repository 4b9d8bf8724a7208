"""The HTTP routes through which a replica's leader uses the vLLM servers of another node.

Nodes share no disk, so the leader sends each version of an adapter here, and removes it again. vLLM's key guards only
some of its routes, and it loads adapters from any path. So it stays on the loopback address, and only what the sampler
needs is passed on to it.

    PUT    /adapters/{name}/{file}
    DELETE /adapters/{name}
    POST   /servers/{number}/v1/{completions, load_lora_adapter or unload_lora_adapter}
    GET    /servers/{number}/health
"""

import asyncio
import hmac
import os
import re
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic_core import to_json

from tunery.schemas.attempts import DISK_VARIABLE, TrainingPoolSpec
from tunery.schemas.models import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tunery.schemas.pool_operations import MAX_OPERATION_BYTES
from tunery.training_pool.disk_share import ADAPTERS_SHARE_OF_DISK
from tunery.training_pool.vllm.process import RunningVllm
from tunery.training_pool.vllm.sizes import highest_rank
from tunery.weights import linear_modules, model_folder

ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
# Room for each job's versions in use, and for those that stay a while because their requests were aborted.
VERSIONS_PER_JOB = 16
_HEADER_BYTES = 16 * 2**20  # room in a file for the names of its tensors
_NAME = r"\w[\w.-]*"


class DiskLimits(NamedTuple):
    file_bytes: int
    total_bytes: int


def disk_limits(spec: TrainingPoolSpec) -> DiskLimits:
    """Return the most that a node takes from its leader."""
    shapes = linear_modules(model_folder(spec.base_model)).values()
    weights = sum(highest_rank(spec) * (outputs + inputs) for outputs, inputs in shapes)
    file_bytes = 2 * 4 * weights + _HEADER_BYTES  # in float32, and twice for the layers of which vLLM has a copy
    total_bytes = spec.max_adapters * VERSIONS_PER_JOB * file_bytes
    if pods_disk := os.environ.get(DISK_VARIABLE):
        total_bytes = min(total_bytes, int(ADAPTERS_SHARE_OF_DISK * int(pods_disk)))
    return DiskLimits(file_bytes, total_bytes)


def authorization(spec: TrainingPoolSpec) -> str:
    """Return the header that opens a relay. Each node derives it from the replica's key, which is never sent."""
    return f"Bearer {hmac.new(spec.key.encode(), b'samplers relay', 'sha256').hexdigest()}"


def application(servers: list[RunningVllm], header: str, folder: Path, limits: DiskLimits) -> web.Application:
    """Return the app. Run it with `handler_cancellation`, so that vLLM aborts a request that the leader has closed."""

    @web.middleware
    async def require_key(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not hmac.compare_digest(request.headers.get("Authorization", "").encode(errors="replace"), header.encode()):
            raise web.HTTPUnauthorized(text="The key is not this replica's.")
        return await handler(request)

    files = _Files(folder, limits)
    proxy = _Proxy(servers, folder)
    app = web.Application(middlewares=[require_key], client_max_size=MAX_OPERATION_BYTES)
    app.cleanup_ctx.append(proxy.connect)
    server = "/servers/{number:[0-9]{1,2}}"
    app.add_routes(
        [
            web.put(f"/adapters/{{name:{_NAME}}}/{{file}}", files.put),
            web.delete(f"/adapters/{{name:{_NAME}}}", files.delete),
            web.post(server + "/{route:v1/load_lora_adapter}", proxy.load),
            web.post(server + "/{route:v1/completions|v1/unload_lora_adapter}", proxy.pass_on),
            web.get(server + "/{route:health}", proxy.pass_on),
        ]
    )
    return app


class _Files:
    """The adapters' files on this node."""

    def __init__(self, folder: Path, limits: DiskLimits) -> None:
        self._folder = folder
        self._limits = limits
        self._sizes: dict[Path, int] = {}  # a file counts in full from its first byte

    async def put(self, request: web.Request) -> web.Response:
        if request.match_info["file"] not in ADAPTER_FILES:
            raise web.HTTPNotFound(text="An adapter has no such file.")
        path = self._folder / request.match_info["name"] / request.match_info["file"]
        size = request.content_length
        if size is None or "Content-Encoding" in request.headers:
            raise web.HTTPLengthRequired(text="A file must be sent uncompressed, with its length.")
        if size > self._limits.file_bytes:
            raise web.HTTPRequestEntityTooLarge(self._limits.file_bytes, size)
        if sum(self._sizes.values()) - self._sizes.get(path, 0) + size > self._limits.total_bytes:
            raise web.HTTPInsufficientStorage(text="The samplers' node has no room for another adapter.")
        self._sizes[path] = size
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                async for chunk in request.content.iter_any():
                    await asyncio.to_thread(file.write, chunk)
        except BaseException:
            path.unlink(missing_ok=True)
            self._sizes.pop(path, None)
            raise
        return web.Response()

    async def delete(self, request: web.Request) -> web.Response:
        adapter = self._folder / request.match_info["name"]
        for file in ADAPTER_FILES:
            self._sizes.pop(adapter / file, None)
        await asyncio.to_thread(shutil.rmtree, adapter, ignore_errors=True)
        return web.Response()


class _Proxy:
    """Passes requests on to this node's servers. It sets no time limit, since the leader has one for each request."""

    def __init__(self, servers: list[RunningVllm], folder: Path) -> None:
        self._servers = servers
        self._folder = folder

    async def connect(self, _: web.Application) -> AsyncIterator[None]:
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as self._session:
            yield

    async def load(self, request: web.Request) -> web.Response:
        """Have a server load an adapter from the files that were sent under its name."""
        try:
            name = (await request.json())["lora_name"]
        except (ValueError, LookupError, TypeError):
            name = None
        if not (isinstance(name, str) and re.fullmatch(_NAME, name)):
            raise web.HTTPBadRequest(text="The request must have the lora_name of an adapter that has been sent.")
        return await self._send(request, to_json({"lora_name": name, "lora_path": str(self._folder / name)}))

    async def pass_on(self, request: web.Request) -> web.Response:
        return await self._send(request, await request.read())

    async def _send(self, request: web.Request, body: bytes) -> web.Response:
        number = int(request.match_info["number"])
        if number >= len(self._servers):
            raise web.HTTPNotFound(text="This node has no such server.")
        server = self._servers[number]
        url = f"{server.url}/{request.match_info['route']}"
        headers = server.headers | {"Content-Type": "application/json"}
        try:
            async with self._session.request(request.method, url, data=body, headers=headers) as response:
                return web.Response(status=response.status, body=await response.read())
        except aiohttp.ClientError:
            raise web.HTTPBadGateway(text="vLLM does not answer.") from None
