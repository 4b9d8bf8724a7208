"""The adapters that a replica's engine holds, and their files."""

import asyncio
import shutil
import time
from pathlib import Path

import aiohttp
from aiohttp import web

from tunery.engine.attempt import Attempt, RefusedError
from tunery.engine.http import error_response
from tunery.schemas.models import ADAPTER_FILES

# vLLM may read an unloaded adapter's files again for a request that is still running, and dies if they are gone.
KEEP_FILES_SECONDS = 3600


class Adapters:
    """When there are too many, the one loaded first goes."""

    def __init__(self, attempt: Attempt, engine: aiohttp.ClientSession, capacity: int) -> None:
        self._attempt = attempt
        self._engine = engine
        self._capacity = capacity
        self._root = Path.cwd() / "adapters"
        self._loaded: list[str] = []
        self._unloaded_at: dict[str, float] = {}
        self._lock = asyncio.Lock()

    async def load(self, http: web.Request) -> web.Response:
        adapter_id = http.match_info["id"]
        async with self._lock:
            if adapter_id in self._loaded:
                return web.Response()
            try:
                if self._unloaded_at.pop(adapter_id, None) is None:
                    await asyncio.to_thread(self._fetch, adapter_id)
            except RefusedError as error:
                return error_response(404, str(error))
            try:
                await self._tell_engine("load", lora_name=adapter_id, lora_path=str(self._root / adapter_id))
            except aiohttp.ClientResponseError as error:
                self._unloaded_at[adapter_id] = time.monotonic()
                return error_response(500, error.message)
            self._loaded.append(adapter_id)
            await self._make_room()
        return web.Response()

    def _fetch(self, adapter_id: str) -> None:
        for name in ADAPTER_FILES:
            self._attempt.download(f"{adapter_id}/{name}", self._root / adapter_id / name)

    async def _make_room(self) -> None:
        now = time.monotonic()
        while len(self._loaded) > self._capacity:
            self._unloaded_at[oldest := self._loaded.pop(0)] = now
            await self._tell_engine("unload", lora_name=oldest)
        for adapter_id in [each for each, at in self._unloaded_at.items() if now - at > KEEP_FILES_SECONDS]:
            del self._unloaded_at[adapter_id]
            await asyncio.to_thread(shutil.rmtree, self._root / adapter_id)

    async def _tell_engine(self, action: str, **body: str) -> None:
        async with self._engine.post(f"/v1/{action}_lora_adapter", json=body) as response:
            if not response.ok:
                raise aiohttp.ClientResponseError(response.request_info, (), message=await response.text())
