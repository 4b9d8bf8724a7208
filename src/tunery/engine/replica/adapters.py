"""The adapters that a replica's engine holds, and their files."""

import asyncio
import logging
import shutil
import time
from pathlib import Path

import aiohttp
from aiohttp import web

from tunery.engine.attempt import Attempt, RefusedError
from tunery.engine.http import error_response
from tunery.engine.replica.adapter_proof import kinds_in
from tunery.schemas.attempts import EngineSpec
from tunery.schemas.models import ADAPTER_FILES

log = logging.getLogger(__name__)

# vLLM may read an unloaded adapter's files again for a request that is still running, and dies if they are gone.
KEEP_FILES_SECONDS = {"vllm": 3600, "embedded": 0}


class IgnoredAdapterError(Exception):
    """The engine would answer as if a part of the adapter were not there."""


class Adapters:
    """When there are too many, the one unused for longest goes, unless it is pinned."""

    def __init__(self, attempt: Attempt, engine: aiohttp.ClientSession, spec: EngineSpec) -> None:
        self.ignored_kinds: set[str] = set()  # of layers, whose adapters the engine would load and not apply
        self._attempt = attempt
        self._engine = engine
        self._capacity = spec.max_adapters
        self._keep_files_seconds = KEEP_FILES_SECONDS[spec.engine]
        self._root = Path.cwd() / "adapters"
        self._used_at: dict[str, float] = {}  # of those that are loaded
        self._unloaded_at: dict[str, float] = {}
        self._lock = asyncio.Lock()

    async def put(self, http: web.Request) -> web.Response:
        """Requests go straight to the engine, so the gateway says here how long each adapter has been idle."""
        now = time.monotonic()
        for adapter_id, seconds in (await http.json())["idle_seconds"].items():
            if adapter_id in self._used_at:
                self._used_at[adapter_id] = max(self._used_at[adapter_id], now - seconds)
        try:
            await self._load(http.match_info["id"])
        except RefusedError as error:
            return error_response(404, str(error))
        except IgnoredAdapterError as error:
            return error_response(500, str(error))
        except aiohttp.ClientResponseError as error:
            return error_response(500, error.message)
        return web.json_response({"loaded": list(self._used_at)})

    async def tend(self) -> None:
        """Load what is pinned, and delete the files that the engine no longer needs."""
        for adapter_id in self._attempt.pinned[: self._capacity - 1]:
            try:
                await self._load(adapter_id)
            except (RefusedError, IgnoredAdapterError, aiohttp.ClientError) as error:
                log.warning("The pinned %s could not be loaded: %s", adapter_id, error)
        async with self._lock:
            await self._delete_files()

    async def _load(self, adapter_id: str) -> None:
        if adapter_id in self._used_at:
            return
        async with self._lock:
            if adapter_id in self._used_at:
                return
            if adapter_id not in self._unloaded_at:
                await asyncio.to_thread(self._fetch, adapter_id)
            self._unloaded_at[adapter_id] = time.monotonic()
            if self.ignored_kinds and (ignored := self.ignored_kinds & kinds_in(self._root / adapter_id)):
                raise IgnoredAdapterError(f"vLLM does not apply adapters to {', '.join(sorted(ignored))}")
            await self._tell_engine("load", lora_name=adapter_id, lora_path=str(self._root / adapter_id))
            del self._unloaded_at[adapter_id]
            self._used_at[adapter_id] = time.monotonic()
            await self._make_room(adapter_id)
            self._attempt.adapters = list(self._used_at)

    def _fetch(self, adapter_id: str) -> None:
        for name in ADAPTER_FILES:
            self._attempt.download(f"{adapter_id}/{name}", self._root / adapter_id / name)

    async def _make_room(self, newest: str) -> None:
        pinned = self._attempt.pinned
        while len(self._used_at) > self._capacity:
            coldest = min(self._used_at, key=lambda each: (each == newest, each in pinned, self._used_at[each]))
            del self._used_at[coldest]
            self._unloaded_at[coldest] = time.monotonic()
            await self._tell_engine("unload", lora_name=coldest)
        await self._delete_files()

    async def _delete_files(self) -> None:
        expired = time.monotonic() - self._keep_files_seconds
        for adapter_id in [each for each, at in self._unloaded_at.items() if at <= expired]:
            del self._unloaded_at[adapter_id]
            await asyncio.to_thread(shutil.rmtree, self._root / adapter_id)

    async def _tell_engine(self, action: str, **body: str) -> None:
        async with self._engine.post(f"/v1/{action}_lora_adapter", json=body) as response:
            if not response.ok:
                raise aiohttp.ClientResponseError(response.request_info, (), message=await response.text())
