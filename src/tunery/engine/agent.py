"""A replica's workload. It starts an engine, and fetches and loads adapters for it by id."""

import asyncio
import logging
import os
import shutil
import socket
import sys
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

import aiohttp
from aiohttp import web

from tunery.engine.attempt import Attempt, RefusedError
from tunery.engine.http import KEY_VARIABLE, application, error_response
from tunery.schemas.attempts import EngineSpec, Ports
from tunery.schemas.models import ADAPTER_FILES

log = logging.getLogger(__name__)

HOST = "127.0.0.1"
HEALTH_SECONDS = 5.0
MAX_FAILED_CHECKS = 4


class Adapters:
    """The adapters that the engine holds, the longest held first. Their files stay while they are loaded."""

    def __init__(self, attempt: Attempt, engine: aiohttp.ClientSession, capacity: int) -> None:
        self._attempt = attempt
        self._engine = engine
        self._capacity = capacity
        self._loaded: OrderedDict[str, Path] = OrderedDict()
        self._lock = asyncio.Lock()

    async def load(self, http: web.Request) -> web.Response:
        adapter_id = http.match_info["id"]
        async with self._lock:
            if adapter_id not in self._loaded:
                folder = Path.cwd() / "adapters" / adapter_id
                try:
                    await self._fetch_and_load(adapter_id, folder)
                except (RefusedError, aiohttp.ClientResponseError) as error:
                    shutil.rmtree(folder)
                    return error_response(404 if isinstance(error, RefusedError) else 500, str(error))
                self._loaded[adapter_id] = folder
            while len(self._loaded) > self._capacity:
                oldest, folder = self._loaded.popitem(last=False)
                await self._tell_engine("/v1/unload_lora_adapter", lora_name=oldest)
                shutil.rmtree(folder)
        return web.Response()

    async def _fetch_and_load(self, adapter_id: str, folder: Path) -> None:
        for name in ADAPTER_FILES:
            await asyncio.to_thread(self._attempt.download, f"{adapter_id}/{name}", folder / name)
        await self._tell_engine("/v1/load_lora_adapter", lora_name=adapter_id, lora_path=str(folder))

    async def _tell_engine(self, route: str, **body: str) -> None:
        async with self._engine.post(route, json=body) as response:
            response.raise_for_status()


async def run(attempt: Attempt) -> int:
    """Serve until the engine exits, and return its status."""
    spec = attempt.spec(EngineSpec)
    listener = socket.create_server((HOST, 0))
    with socket.create_server((HOST, 0)) as reserved:
        ports = Ports(engine=reserved.getsockname()[1], agent=listener.getsockname()[1])
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "tunery.engine.server", spec.base_model.model_dump_json(), HOST, str(ports.engine)),
        env={**os.environ, KEY_VARIABLE: spec.api_key},
    )
    headers = {"Authorization": f"Bearer {spec.api_key}"}
    async with aiohttp.ClientSession(f"http://{HOST}:{ports.engine}", headers=headers) as engine:
        app = application(spec.api_key)
        app.router.add_put("/adapters/{id:[a-z0-9-]+}", Adapters(attempt, engine, spec.max_adapters).load)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        failed_checks = 0
        while process.returncode is None:
            if await _healthy(engine):
                failed_checks = 0
                attempt.progress()
                if not attempt.ports:
                    attempt.ports = ports
                    await asyncio.to_thread(attempt.beat)
            elif attempt.ports and (failed_checks := failed_checks + 1) == MAX_FAILED_CHECKS:
                log.error("The engine has stopped answering")
                process.kill()
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), HEALTH_SECONDS if attempt.ports else 0.1)
        return process.returncode


async def _healthy(engine: aiohttp.ClientSession) -> bool:
    with suppress(aiohttp.ClientError, TimeoutError):
        async with engine.get("/health", timeout=aiohttp.ClientTimeout(total=HEALTH_SECONDS)) as response:
            return response.ok
    return False


if __name__ == "__main__":
    sys.exit(f"The engine exited with status {asyncio.run(run(Attempt()))}.")
