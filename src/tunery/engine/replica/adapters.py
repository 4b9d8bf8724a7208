"""Downloads adapters, loads them into a replica's engine, and evicts them when it holds too many.

Tenants share the engine, so an adapter that is slow, damaged or refused holds up only its own tenant's loads.
"""

import asyncio
import logging
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

import aiohttp
import httpx
from aiohttp import web
from safetensors import SafetensorError

from tunery.engine.attempt import Attempt, RefusedError
from tunery.engine.http import error_response
from tunery.engine.replica.adapter_proof import kinds_in
from tunery.engine.replica.health import is_healthy
from tunery.families.spellings import place_of
from tunery.schemas.attempts import ADAPTER_REFUSED, DATA_DAMAGED, RANK_TOO_HIGH, EngineSpec
from tunery.schemas.models import ADAPTER_FILES

log = logging.getLogger(__name__)

# vLLM may read an unloaded adapter's files again for a request that is still running, and dies if they are gone.
KEEP_FILES_SECONDS = {"vllm": 3600, "embedded": 0}
DOWNLOAD_SECONDS = 300.0
IDLE_SECONDS = 300.0  # an adapter that has been unused for this long gives way to any other
# How long a failure is given as the answer before its adapter is tried again, by the failure's status.
RETRY_SECONDS = {404: 15.0, 409: 15.0, 503: 2.0, 500: 0.0}


class LoadError(Exception):
    """An adapter was not loaded. The status tells the gateway why.

    404: it is deleted. 409: it is damaged or refused. 503: it cannot be fetched for now. 500: the engine has failed.
    """

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.retry_at = time.monotonic() + RETRY_SECONDS[status]


Load = asyncio.Task[LoadError | None]


class Adapters:
    """The adapters that one engine has loaded.

    Past its capacity, the least recently used adapter is unloaded. Pinned adapters, which the control plane has asked
    the replica to keep, go last. A tenant that has over half of the places unloads its own before any other tenant's.
    """

    def __init__(self, attempt: Attempt, engine: aiohttp.ClientSession, spec: EngineSpec) -> None:
        self.ignored_kinds: set[str] = set()  # kinds of layer on which the engine would ignore an adapter
        self.rewrites: list[Callable[[Path], None]] = []  # what fits a downloaded adapter to the engine's weights
        self._attempt = attempt
        self._engine = engine
        self._capacity = spec.max_adapters
        self._keep_files_seconds = KEEP_FILES_SECONDS[spec.engine]
        self._root = Path.cwd() / "adapters"
        self._used_at: dict[str, float] = {}  # when each loaded adapter was last used
        self._tenant_ids: dict[str, str] = {}  # whose each loaded adapter is, where that is known
        self._unloaded_at: dict[str, float] = {}  # the adapters that are on disk but not loaded, and since when
        self._loads: dict[str, Load] = {}  # the loads in progress, by adapter
        self._failures: dict[str, LoadError] = {}  # the loads that failed lately, by adapter
        self._tenant_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._engine_lock = asyncio.Lock()  # never held during a download

    async def put(self, request: web.Request) -> web.Response:
        """Handle the gateway's `PUT /adapters/{id}`: load that adapter, and reply with the ids of all that are loaded.

        Inference requests may bypass the agent, so the gateway reports in the body how long each adapter was idle.
        """
        body = await request.json()
        now = time.monotonic()
        for adapter_id, seconds in body["idle_seconds"].items():
            if adapter_id in self._used_at:
                self._used_at[adapter_id] = max(self._used_at[adapter_id], now - seconds)
        if "rank" in body and body["rank"] > self._attempt.max_rank:  # the control plane is replacing this replica
            message = f"the engine was started for ranks up to {self._attempt.max_rank}, and is being replaced"
            return error_response(503, message, code=RANK_TOO_HIGH)
        adapter_id = request.match_info["id"]
        load = self._start(adapter_id, body.get("tenant_id"))
        failure = await asyncio.shield(load) if load else self._failures.get(adapter_id)
        if failure:
            return error_response(failure.status, str(failure), code=failure.code)
        return web.json_response({"loaded": list(self._used_at)})

    def has_files(self, adapter_id: str) -> bool:
        """Return whether the adapter is loaded, or was evicted and can be loaded again without a download."""
        return adapter_id in self._used_at or adapter_id in self._unloaded_at

    async def use(self, adapter_id: str, tenant_id: str) -> None:
        """Note that a request is about to use an adapter, and load it again if it has been evicted."""
        if adapter_id in self._used_at:
            self._used_at[adapter_id] = time.monotonic()
        elif load := self._start(adapter_id, tenant_id):
            await asyncio.shield(load)

    def maintain(self) -> list[Load]:
        """Delete the files that the engine no longer needs. Start to load the pinned adapters, and return the loads."""
        self._delete_expired_files()
        pinned = self._attempt.pinned[: self._capacity - 1]  # this leaves room for one that is not pinned
        return [load for adapter_id in pinned if (load := self._start(adapter_id, None))]

    def _start(self, adapter_id: str, tenant_id: str | None) -> Load | None:
        """Return the adapter's load, which all its requests share, or None if it is loaded or has just failed.

        The tenant is unknown for a pinned adapter, and to a gateway of the previous release.
        """
        now = time.monotonic()
        self._failures = {name: failure for name, failure in self._failures.items() if now < failure.retry_at}
        if adapter_id in self._used_at or adapter_id in self._failures:
            return None
        if adapter_id not in self._loads:
            self._loads[adapter_id] = asyncio.create_task(self._try_to_load(adapter_id, tenant_id))
        return self._loads[adapter_id]

    async def _try_to_load(self, adapter_id: str, tenant_id: str | None) -> LoadError | None:
        """Load an adapter in its turn among its tenant's, and return the failure if there is one."""
        try:
            async with self._tenant_locks[tenant_id] if tenant_id else asyncio.Lock():
                if tenant_id:
                    self._tenant_ids[adapter_id] = tenant_id
                await self._load(adapter_id)
        except LoadError as failure:
            log.warning("%s could not be loaded: %s", adapter_id, failure)
            self._failures[adapter_id] = failure
            if adapter_id not in self._unloaded_at | self._used_at:  # no request can be running on its files
                shutil.rmtree(self._root / adapter_id, ignore_errors=True)
            return failure
        finally:
            del self._loads[adapter_id]
            if adapter_id not in self._used_at:
                self._tenant_ids.pop(adapter_id, None)
        return None

    async def _load(self, adapter_id: str) -> None:
        folder = self._root / adapter_id
        if adapter_id not in self._unloaded_at:
            await self._download(adapter_id, folder)
        self._require_applied(folder)
        async with self._engine_lock:
            refusal = await self._tell_engine("load", lora_name=adapter_id, lora_path=str(folder))
            if refusal and "already been loaded" not in refusal:  # as it has, if an earlier reply was lost
                if await is_healthy(self._engine):
                    raise LoadError(409, ADAPTER_REFUSED, refusal)
                raise LoadError(500, "engine_failed", refusal)
            self._unloaded_at.pop(adapter_id, None)
            self._used_at[adapter_id] = time.monotonic()
            await self._evict(adapter_id)
            self._attempt.adapters = list(self._used_at)

    async def _download(self, adapter_id: str, folder: Path) -> None:
        try:
            async with asyncio.timeout(DOWNLOAD_SECONDS):
                for name in ADAPTER_FILES:
                    await self._attempt.fetch(f"{adapter_id}/{name}", folder / name)
            for rewrite in self.rewrites:
                await asyncio.to_thread(rewrite, folder)
        except SafetensorError as error:
            raise LoadError(409, ADAPTER_REFUSED, f"its weights cannot be read or rewritten: {error}") from None
        except RefusedError as error:
            if error.detail.code == DATA_DAMAGED:
                raise LoadError(409, DATA_DAMAGED, error.detail.message) from None
            if error.status == 404:
                raise LoadError(404, "model_not_found", error.detail.message) from None
            raise LoadError(503, "fetch_failed", str(error)) from None
        except (httpx.HTTPError, OSError) as error:  # a timeout and a full disk are both an OSError
            raise LoadError(503, "fetch_failed", repr(error)) from None

    def _require_applied(self, folder: Path) -> None:
        """Refuse an adapter if the engine would answer as if a part of it were not there."""
        try:
            changed = set(map(place_of, kinds_in(folder))) if self.ignored_kinds else set()
        except SafetensorError as error:
            raise LoadError(409, ADAPTER_REFUSED, f"its weights cannot be read: {error}") from None
        if ignored := [kind for kind in self.ignored_kinds if place_of(kind) in changed]:
            raise LoadError(409, ADAPTER_REFUSED, f"vLLM does not apply adapters to {', '.join(sorted(ignored))}")

    async def _evict(self, newest: str) -> None:
        while len(self._used_at) > self._capacity:
            evicted = self._first_to_evict(newest)
            del self._used_at[evicted]
            self._tenant_ids.pop(evicted, None)
            self._unloaded_at[evicted] = time.monotonic()
            if refusal := await self._tell_engine("unload", lora_name=evicted):
                log.warning("%s could not be unloaded: %s", evicted, refusal)
        self._delete_expired_files()

    def _first_to_evict(self, newest: str) -> str:
        places = Counter(self._tenant_ids.values())
        idle_since = time.monotonic() - IDLE_SECONDS

        def claim_to_stay(name: str) -> tuple[bool, bool, bool, float]:
            over_share = places[self._tenant_ids.get(name, "")] > max(2, self._capacity // 2)
            protected = self._used_at[name] > idle_since and not over_share
            return name == newest, name in self._attempt.pinned, protected, self._used_at[name]

        return min(self._used_at, key=claim_to_stay)

    def _delete_expired_files(self) -> None:
        cutoff = time.monotonic() - self._keep_files_seconds
        for adapter_id, unloaded_at in list(self._unloaded_at.items()):
            if unloaded_at <= cutoff and adapter_id not in self._loads:
                del self._unloaded_at[adapter_id]
                shutil.rmtree(self._root / adapter_id)

    async def _tell_engine(self, action: str, **body: str) -> str | None:
        """Have the engine load or unload an adapter, and return its refusal if it gives one."""
        try:
            async with self._engine.post(f"/v1/{action}_lora_adapter", json=body) as response:
                return None if response.ok else f"{response.status} {await response.text():.500}"
        except (aiohttp.ClientError, TimeoutError) as error:
            raise LoadError(500, "engine_failed", repr(error)) from None
