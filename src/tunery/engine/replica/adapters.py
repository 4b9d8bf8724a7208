"""Downloads adapters, loads them into a replica's engine, and evicts them when it holds too many."""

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
    """The adapters that one engine has loaded.

    Past its capacity, the least recently used adapter is unloaded. Pinned adapters, which the control plane has asked
    the replica to keep, go last.
    """

    def __init__(self, attempt: Attempt, engine: aiohttp.ClientSession, spec: EngineSpec) -> None:
        self.ignored_kinds: set[str] = set()  # kinds of layer on which the engine would ignore an adapter
        self._attempt = attempt
        self._engine = engine
        self._capacity = spec.max_adapters
        self._keep_files_seconds = KEEP_FILES_SECONDS[spec.engine]
        self._root = Path.cwd() / "adapters"
        self._used_at: dict[str, float] = {}  # when each loaded adapter was last used
        self._unloaded_at: dict[str, float] = {}  # the adapters that are on disk but not loaded, and since when
        self._lock = asyncio.Lock()

    async def put(self, request: web.Request) -> web.Response:
        """Handle the gateway's `PUT /adapters/{id}`: load that adapter, and reply with the ids of all that are loaded.

        Inference requests bypass the agent, so the gateway reports in the body how long each adapter has been idle.
        """
        now = time.monotonic()
        for adapter_id, seconds in (await request.json())["idle_seconds"].items():
            if adapter_id in self._used_at:
                self._used_at[adapter_id] = max(self._used_at[adapter_id], now - seconds)
        try:
            await self._load(request.match_info["id"])
        except RefusedError as error:
            return error_response(404, str(error))
        except IgnoredAdapterError as error:
            return error_response(500, str(error))
        except aiohttp.ClientResponseError as error:
            return error_response(500, error.message)
        return web.json_response({"loaded": list(self._used_at)})

    async def maintain(self) -> None:
        """Load the pinned adapters, and delete the files that the engine no longer needs."""
        for adapter_id in self._attempt.pinned[: self._capacity - 1]:  # this leaves room for one that is not pinned
            try:
                await self._load(adapter_id)
            except (RefusedError, IgnoredAdapterError, aiohttp.ClientError) as error:
                log.warning("The pinned adapter %s could not be loaded: %s", adapter_id, error)
        async with self._lock:
            await self._delete_expired_files()

    async def _load(self, adapter_id: str) -> None:
        if adapter_id in self._used_at:
            return
        async with self._lock:
            if adapter_id in self._used_at:  # another request loaded it while this one waited
                return
            folder = self._root / adapter_id
            if adapter_id not in self._unloaded_at:
                for name in ADAPTER_FILES:
                    await asyncio.to_thread(self._attempt.download, f"{adapter_id}/{name}", folder / name)
            self._unloaded_at[adapter_id] = time.monotonic()
            if self.ignored_kinds and (ignored := self.ignored_kinds & kinds_in(folder)):
                raise IgnoredAdapterError(f"vLLM does not apply adapters to {', '.join(sorted(ignored))}")
            await self._tell_engine("load", lora_name=adapter_id, lora_path=str(folder))
            del self._unloaded_at[adapter_id]
            self._used_at[adapter_id] = time.monotonic()
            await self._evict(adapter_id)
            self._attempt.adapters = list(self._used_at)

    async def _evict(self, newest: str) -> None:
        pinned = self._attempt.pinned
        while len(self._used_at) > self._capacity:
            evicted = min(self._used_at, key=lambda name: (name == newest, name in pinned, self._used_at[name]))
            del self._used_at[evicted]
            self._unloaded_at[evicted] = time.monotonic()
            await self._tell_engine("unload", lora_name=evicted)
        await self._delete_expired_files()

    async def _delete_expired_files(self) -> None:
        cutoff = time.monotonic() - self._keep_files_seconds
        for adapter_id, unloaded_at in list(self._unloaded_at.items()):
            if unloaded_at <= cutoff:
                del self._unloaded_at[adapter_id]
                await asyncio.to_thread(shutil.rmtree, self._root / adapter_id)

    async def _tell_engine(self, action: str, **body: str) -> None:
        async with self._engine.post(f"/v1/{action}_lora_adapter", json=body) as response:
            if not response.ok:
                raise aiohttp.ClientResponseError(response.request_info, (), message=await response.text())
