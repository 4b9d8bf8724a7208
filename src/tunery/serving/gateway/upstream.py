"""Delivers a request to an engine: waits for a cold start, loads the adapter, and retries if a replica dies.

Each replica is an engine with an agent beside it. The agent loads adapters and watches over the engine.
"""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
from pydantic_core import to_json

from tunery.accounts.callers import Caller
from tunery.catalog.capacity import engine_for
from tunery.core.cache import BriefCache
from tunery.core.errors import ApiError
from tunery.core.ids import digest, new_id
from tunery.core.platform import Platform
from tunery.schemas.attempts import ABANDON_PATH, ENGINE_KEEP_ALIVE_SECONDS, REQUEST_HEADER, TENANT_HEADER
from tunery.serving.gateway.adapter_loads import AdapterLoads
from tunery.serving.gateway.balancer import Balancer
from tunery.serving.models import Target
from tunery.serving.pools import demand, replicas
from tunery.serving.pools.replicas import Replica

log = logging.getLogger(__name__)

# Limits on requests in progress. A pool's limit is multiplied by its ready replicas, or by one while it has none.
MAX_REQUESTS_PER_POOL = 512
MAX_REQUESTS_PER_TENANT = 256
MAX_REQUESTS_PER_INFERENCE_KEY = 64
POLL_SECONDS = 0.1
# A request that an engine died on may be what killed it, so it is sent only a few times.
MAX_SENDS = 3
MAX_LOADS = 8  # how often one request may have its adapter loaded
TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=5)  # an engine that hangs is stopped by its agent


class PoolNotReadyError(ApiError):
    """A pool is starting or is full, so the request never reached an engine, and may well succeed later."""


@dataclass
class PoolSlot:
    """One request's slot in a pool, from `Upstream.enter` to `Upstream.leave`."""

    target: Target
    tenant_id: str
    owners: tuple[str, ...]  # the tenant, and perhaps the key, whose concurrency limits the request counts towards
    cache_owner: str  # only requests with the same owner share the engine's prefix cache
    balancer: Balancer
    replica: Replica | None = None
    request_name: str = ""  # what the replica knows the request by

    def release(self, failed: bool = False) -> None:
        if self.replica:
            self.balancer.release(self.replica, failed)
            self.replica = None


class Upstream:
    """One gateway's connections to the engines. It also reports each pool's demand, which drives autoscaling."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._id = new_id("gateway-")
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=ENGINE_KEEP_ALIVE_SECONDS)
        self._http = aiohttp.ClientSession(connector=connector, timeout=TIMEOUT, cookie_jar=aiohttp.DummyCookieJar())
        self._adapter_loads = AdapterLoads(self._http)
        self._replicas: BriefCache[list[Replica] | None] = BriefCache()
        self._ready_counts: dict[str, int] = {}  # the replicas that take requests, by pool
        self._in_flight: Counter[str] = Counter()  # the requests in progress, by tenant id or key id
        self._balancers: dict[str, Balancer] = {}
        self._reporters: dict[str, asyncio.Task[None]] = {}
        self._engines: dict[str, str] = {}  # the kind of each pool's engines, worked out anew after it has been idle

    async def close(self) -> None:
        for reporter in self._reporters.values():
            reporter.cancel()
        await self._http.close()

    def enter(self, caller: Caller, target: Target) -> PoolSlot:
        """Give a request a slot in its pool, where it counts as demand. No one caller can take all the slots."""
        pool_id = target.pool_id
        limits = _concurrency_limits(caller)
        for owner, limit in limits.items():
            if self._in_flight[owner] >= limit:
                message = f"You have {limit} requests in progress, which is the limit. Try again shortly."
                raise ApiError(429, message, code="rate_limit_exceeded", retry_after=1)
        balancer = self._balancers.get(pool_id)
        if not balancer:
            balancer = self._balancers[pool_id] = Balancer(self._platform.settings.requests_per_replica)
        if not balancer.has_place(caller.tenant_id, MAX_REQUESTS_PER_POOL * self._ready_counts.get(pool_id, 1)):
            raise _unavailable(f"{target.base.id} has too many requests waiting.", PoolNotReadyError)
        self._in_flight.update(limits.keys())
        balancer.enter(caller.tenant_id)
        if pool_id not in self._reporters:
            self._engines[pool_id] = engine_for(self._platform.settings, target.base, shared=not target.deployment)
            self._reporters[pool_id] = asyncio.create_task(self._report_demand(target, balancer))
        # Inference keys belong to a tenant's different customers, who must not share cached prompts.
        cache_owner = caller.key_id if caller.inference_only else caller.tenant_id
        return PoolSlot(target, caller.tenant_id, tuple(limits), cache_owner, balancer)

    def leave(self, slot: PoolSlot) -> None:
        slot.release()
        slot.balancer.leave(slot.tenant_id)
        for owner in slot.owners:
            self._in_flight[owner] -= 1
            if not self._in_flight[owner]:
                del self._in_flight[owner]

    def runs_vllm(self, target: Target) -> bool:
        return self._engines[target.pool_id] == "vllm"

    async def send(
        self, slot: PoolSlot, route: str, body: dict[str, Any], wait: float | None
    ) -> aiohttp.ClientResponse:
        """Send a request to a replica, and return its 200 response, whose stream is still to be read.

        `wait` shortens how many seconds to wait for a cold start. The engine is sent an adapter's id, never a name that
        a user chose.
        """
        target = slot.target
        max_wait = self._platform.settings.cold_start_seconds
        adapter_id = target.adapter.id if target.adapter and not target.deployment else None
        body = {**body, "model": adapter_id or target.base.id}
        timeout = max_wait if wait is None else min(wait, max_wait)
        deadline = time.monotonic() + timeout
        self._adapter_loads.refuse_if_failing(adapter_id)
        sends = loads = 0
        while sends < MAX_SENDS and loads < MAX_LOADS:
            replica = slot.replica
            if not replica:
                replica = slot.replica = slot.balancer.take(await self._wait_for_replicas(target, deadline), adapter_id)
            body["cache_salt"] = digest(replica.api_key + slot.cache_owner)  # keeps owners' cached prompts apart
            slot.request_name = new_id("request-")
            try:
                response = await self._http.post(
                    replica.engine_url + route, data=to_json(body), headers=_headers(replica, slot)
                )
                if not response.ok:
                    await response.read()
                if response.status != 404 or not (target.adapter and adapter_id):
                    return await _require_ok(response)
                loads += 1  # a 404 means that the engine has not loaded the adapter
                await self._adapter_loads.load(slot.balancer, replica, target.adapter)
            except (aiohttp.ClientError, TimeoutError) as error:
                if not isinstance(error, aiohttp.ClientConnectorError):  # the engine may have received the request
                    sends += 1
                    deadline = time.monotonic() + timeout
                slot.release(failed=True)
                self._replicas.clear()
                await self._sleep_or_time_out(target, deadline)
        raise _unavailable(f"The engine for {target.base.id} could not answer.")

    async def abandon(self, slot: PoolSlot) -> int | None:
        """Have the replica stop all of a request but the prefills that have begun (see `engine/abandoning.py`).

        Return how many prompts to wait for, or None if the answer has already ended. A deployment's vLLM and a replica
        of the previous release cannot do this, and are left at the first token.
        """
        if replica := slot.replica:
            with suppress(aiohttp.ClientError, TimeoutError):
                async with self._http.post(replica.engine_url + ABANDON_PATH, headers=_headers(replica, slot)) as reply:
                    reply.raise_for_status()
                    prompts: int | None = (await reply.json())["prompts_begun"]
                    return prompts
        return 1

    async def wait_for_cold_start(self, target: Target, seconds: float) -> None:
        """Return once the pool has a ready replica, or raise 503 if it has none after `seconds`."""
        await self._wait_for_replicas(target, time.monotonic() + seconds)

    async def _wait_for_replicas(self, target: Target, deadline: float) -> list[Replica]:
        pool_id = target.pool_id
        while True:
            ready = await self._replicas.get(pool_id, lambda: self._ready_replicas(target))
            if ready:
                self._ready_counts[pool_id] = len(ready)
                return ready
            self._ready_counts.pop(pool_id, None)
            await self._sleep_or_time_out(target, deadline)

    def _ready_replicas(self, target: Target) -> list[Replica] | None:
        """Return the pool's ready replicas, or None while one may yet start. Raise 503 if none will."""
        if ready := replicas.ready_replicas(self._platform.db, target.pool_id):
            return ready
        if error := replicas.lasting_error(self._platform.db, target.pool_id):
            message = f"The engine for {target.base.id} cannot start: {error.rstrip('.')}. Ask the operator."
            raise ApiError(503, message, code="model_unavailable")
        return None

    async def _sleep_or_time_out(self, target: Target, deadline: float) -> None:
        remaining = deadline - time.monotonic()
        if remaining <= 0:
            failing = await asyncio.to_thread(replicas.has_failed, self._platform.db, target.pool_id)
            state = "keeps failing; the server's log says why" if failing else "is still starting"
            raise _unavailable(f"The engine for {target.base.id} {state}.", ApiError if failing else PoolNotReadyError)
        await asyncio.sleep(min(POLL_SECONDS, remaining))

    async def _report_demand(self, target: Target, balancer: Balancer) -> None:
        """Write the pool's demand to the database at intervals, until it has been reported as zero."""
        db = self._platform.db
        pool_id = target.pool_id
        while True:
            load = balancer.take_demand()
            try:
                await asyncio.to_thread(demand.report, db, pool_id, target.base_model_id, self._id, load)
            except Exception:
                log.exception("Demand for %s could not be written", pool_id)
            if load.requests:
                await asyncio.sleep(demand.REPORT_SECONDS)
            elif balancer.idle:
                del self._reporters[pool_id]
                return


def _concurrency_limits(caller: Caller) -> dict[str, int]:
    key_limit = {caller.key_id: MAX_REQUESTS_PER_INFERENCE_KEY} if caller.inference_only else {}
    return {caller.tenant_id: MAX_REQUESTS_PER_TENANT, **key_limit}


def _headers(replica: Replica, slot: PoolSlot) -> dict[str, str]:
    return {
        "Authorization": f"Bearer {replica.api_key}",
        "Content-Type": "application/json",
        TENANT_HEADER: slot.tenant_id,
        REQUEST_HEADER: slot.request_name,
    }


async def _require_ok(response: aiohttp.ClientResponse) -> aiohttp.ClientResponse:
    if response.status == 400:
        error = (await response.json())["error"]
        raise ApiError(400, error["message"], error.get("param"))
    if not response.ok:
        log.error("An engine answered %s: %.500s", response.status, await response.text())
        raise _unavailable("The engine could not take the request.")
    return response


def _unavailable(message: str, kind: type[ApiError] = ApiError) -> ApiError:
    return kind(503, f"{message} Try again shortly.", code="model_unavailable", retry_after=5)
