"""Gets a request to an engine: it waits out a cold start, loads the adapter, and survives a dead replica."""

import asyncio
import logging
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import aiohttp
from pydantic_core import to_json

from tunery.accounts.callers import Caller
from tunery.core.cache import BriefCache
from tunery.core.errors import ApiError
from tunery.core.ids import digest, new_id
from tunery.core.platform import Platform
from tunery.serving.gateway.balancer import Balancer
from tunery.serving.models import Target
from tunery.serving.pools import demand
from tunery.serving.pools import workload as pool_workload
from tunery.serving.pools.workload import Replica

log = logging.getLogger(__name__)

# For each ready replica, and for a pool that has none yet.
MAX_REQUESTS_PER_POOL = 512
MAX_REQUESTS_PER_TENANT = 256
MAX_REQUESTS_PER_INFERENCE_KEY = 64
POLL_SECONDS = 0.1
# A request that an engine took and then died on may be the cause, so it is not sent again for ever.
MAX_SENDS = 3
MAX_LOADS = 8
TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=5)  # an engine that hangs is stopped by its agent


@dataclass
class Place:
    """One request's place in a pool, from `Upstream.enter` to `Upstream.leave`."""

    target: Target
    shares: tuple[str, ...]
    cache_owner: str
    balancer: Balancer
    replica: Replica | None = None

    def release(self, failed: bool = False) -> None:
        if self.replica:
            self.balancer.release(self.replica, failed)
            self.replica = None


class Upstream:
    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._id = new_id("gateway-")
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=TIMEOUT, cookie_jar=aiohttp.DummyCookieJar()
        )
        self._replicas: BriefCache[list[Replica] | None] = BriefCache()
        self._sizes: dict[str, int] = {}
        self._in_flight: Counter[str] = Counter()
        self._balancers: dict[str, Balancer] = {}
        self._reporters: dict[str, asyncio.Task[None]] = {}

    async def close(self) -> None:
        for reporter in self._reporters.values():
            reporter.cancel()
        await self._http.close()

    def enter(self, caller: Caller, target: Target) -> Place:
        """Count a request as demand on its pool. No one caller can take all the places."""
        pool_id, shares = target.pool_id, _shares(caller)
        for owner, limit in shares.items():
            if self._in_flight[owner] >= limit:
                message = f"You have {limit} requests in progress, which is the limit. Try again shortly."
                raise ApiError(429, message, code="rate_limit_exceeded", retry_after=1)
        if not (balancer := self._balancers.get(pool_id)):
            balancer = self._balancers[pool_id] = Balancer(self._platform.settings.requests_per_replica)
        if balancer.requests >= MAX_REQUESTS_PER_POOL * self._sizes.get(pool_id, 1):
            raise _unavailable(f"{target.base.id} has too many requests waiting.")
        self._in_flight.update(shares.keys())
        balancer.enter()
        if pool_id not in self._reporters:
            self._reporters[pool_id] = asyncio.create_task(self._report_demand(target, balancer))
        # Whoever holds an inference key is a stranger to the tenant's other customers.
        return Place(target, tuple(shares), caller.key_id if caller.inference_only else caller.tenant_id, balancer)

    def leave(self, place: Place) -> None:
        place.release()
        place.balancer.leave()
        for owner in place.shares:
            self._in_flight[owner] -= 1
            if not self._in_flight[owner]:
                del self._in_flight[owner]

    async def send(self, place: Place, route: str, body: dict[str, Any], wait: float | None) -> aiohttp.ClientResponse:
        """The engine's 200, read to its end unless it is a stream. An engine sees ids, never a user's name."""
        target, longest = place.target, self._platform.settings.cold_start_seconds
        adapter_id = target.adapter.id if target.adapter and not target.deployment else None
        body = {**body, "model": adapter_id or target.base.id}
        patience = longest if wait is None else min(wait, longest)
        deadline = time.monotonic() + patience
        sends = loads = 0
        while sends < MAX_SENDS and loads < MAX_LOADS:
            if not (replica := place.replica):
                replica = place.replica = place.balancer.take(await self._ready(target, deadline), adapter_id)
            body["cache_salt"] = digest(replica.api_key + place.cache_owner)  # keeps owners' cached prompts apart
            try:
                response = await self._http.post(replica.engine_url + route, data=to_json(body), headers=_key(replica))
                if not (response.ok and body["stream"]):
                    await response.read()
                if response.status != 404 or not adapter_id:
                    return await _accepted(response)
                loads += 1
                await self._load(place.balancer, replica, adapter_id)
            except (aiohttp.ClientError, TimeoutError) as error:
                if not isinstance(error, aiohttp.ClientConnectorError):
                    sends += 1
                    deadline = time.monotonic() + patience
                place.release(failed=True)
                self._replicas.clear()
                await self._pause(target, deadline)
        raise _unavailable(f"The engine for {target.base.id} could not answer.")

    async def _ready(self, target: Target, deadline: float) -> list[Replica]:
        db, pool_id = self._platform.db, target.pool_id
        while not (
            ready := await self._replicas.get(pool_id, lambda: pool_workload.ready_replicas(db, pool_id) or None)
        ):
            self._sizes.pop(pool_id, None)
            await self._pause(target, deadline)
        self._sizes[pool_id] = len(ready)
        return ready

    async def _pause(self, target: Target, deadline: float) -> None:
        if (left := deadline - time.monotonic()) <= 0:
            failing = await asyncio.to_thread(pool_workload.has_failed, self._platform.db, target.pool_id)
            state = "keeps failing; the server's log says why" if failing else "is still starting"
            raise _unavailable(f"The engine for {target.base.id} {state}.")
        await asyncio.sleep(min(POLL_SECONDS, left))

    async def _load(self, balancer: Balancer, replica: Replica, adapter_id: str) -> None:
        url, body = f"{replica.agent_url}/adapters/{adapter_id}", {"idle_seconds": balancer.idle_seconds(replica)}
        async with self._http.put(url, json=body, headers=_key(replica)) as response:
            if response.status == 404:
                raise ApiError(404, "The model has been deleted.", "model", "model_not_found")
            if not response.ok:
                log.error("%s could not be loaded: %s", adapter_id, await response.text())
                response.raise_for_status()
            balancer.note_loaded(replica, (await response.json())["loaded"])

    async def _report_demand(self, target: Target, balancer: Balancer) -> None:
        """Until it has reported that there is none."""
        db, pool_id = self._platform.db, target.pool_id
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


def _shares(caller: Caller) -> dict[str, int]:
    own = {caller.key_id: MAX_REQUESTS_PER_INFERENCE_KEY} if caller.inference_only else {}
    return {caller.tenant_id: MAX_REQUESTS_PER_TENANT, **own}


def _key(replica: Replica) -> dict[str, str]:
    return {"Authorization": f"Bearer {replica.api_key}", "Content-Type": "application/json"}


async def _accepted(response: aiohttp.ClientResponse) -> aiohttp.ClientResponse:
    if response.status == 400:
        error = (await response.json())["error"]
        raise ApiError(400, error["message"], error.get("param"))
    if not response.ok:
        log.error("An engine answered %s: %.500s", response.status, await response.text())
        raise _unavailable("The engine could not take the request.")
    return response


def _unavailable(message: str) -> ApiError:
    return ApiError(503, f"{message} Try again shortly.", code="model_unavailable", retry_after=5)
