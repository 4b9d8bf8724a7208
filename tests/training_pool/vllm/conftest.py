"""Stand-ins for vLLM that hold or fail requests when told to, behind a real relay."""

import asyncio
import threading
from pathlib import Path

import pytest
from aiohttp import web

from tunery.training_pool.vllm import relay
from tunery.training_pool.vllm.process import RunningVllm
from tunery.training_pool.vllm.servers import Server

ROOMY = relay.DiskLimits(2**20, 2**30)


class HoldingVllm:
    """Answers a request only once `lets_pass` is true of it. `held` has those that wait."""

    def __init__(self):
        self.lets_pass = lambda body: True
        self.is_healthy = True
        self.loads_to_refuse = 0
        self.loads = []
        self.loaded = set()
        self.held = []
        self.answered = []
        self.app = web.Application()
        self.app.router.add_get("/health", self._health)
        self.app.router.add_post("/v1/load_lora_adapter", self._load)
        self.app.router.add_post("/v1/unload_lora_adapter", self._unload)
        self.app.router.add_post("/v1/completions", self._complete)

    async def _health(self, _):
        return web.Response(status=200 if self.is_healthy else 503)

    async def _load(self, request):
        body = await request.json()
        if self.loads_to_refuse:
            self.loads_to_refuse -= 1
            raise web.HTTPInternalServerError
        if not all((Path(body["lora_path"]) / name).exists() for name in relay.ADAPTER_FILES):
            raise web.HTTPNotFound
        self.loads.append(body)
        self.loaded.add(body["lora_name"])
        return web.Response()

    async def _unload(self, request):
        self.loaded.remove((await request.json())["lora_name"])
        return web.Response()

    async def _complete(self, request):
        body = await request.json()
        self.held.append(body)
        try:
            while not self.lets_pass(body):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        finally:
            self.held.remove(body)
        if body["model"] not in self.loaded:
            raise web.HTTPNotFound
        self.answered.append(body)
        return web.json_response({"choices": [{"token_ids": [1], "logprobs": {"token_logprobs": [-1.0]}}]})


class Node:
    """Another node's relay, with stand-ins behind it."""

    def __init__(self, serve, folder, count, limits):
        self.folder = folder
        self.headers = {"Authorization": "Bearer right"}
        self.vllms = [HoldingVllm() for _ in range(count)]
        running = [RunningVllm(serve(vllm.app), {}, None) for vllm in self.vllms]
        self.url = serve(relay.application(running, self.headers["Authorization"], folder, limits))
        self.servers = [Server(f"{self.url}/servers/{number}", self.headers, self.url) for number in range(count)]

    def names(self):
        return sorted(each.name for each in self.folder.glob("*"))


@pytest.fixture
def start_node(tmp_path):
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    runners = []

    async def listen(app):
        runners.append(web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1))
        await runners[-1].setup()
        await web.TCPSite(runners[-1], "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{runners[-1].addresses[0][1]}"

    def serve(app):
        return asyncio.run_coroutine_threadsafe(listen(app), loop).result()

    yield lambda count=1, limits=ROOMY: Node(serve, tmp_path / "relayed", count, limits)
    for runner in reversed(runners):
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
