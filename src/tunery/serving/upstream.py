"""Gets a request to an engine: it waits out a cold start, loads the adapter, and survives a dead replica."""

import asyncio
import logging
import time
from collections import Counter
from typing import Any

import aiohttp

from tunery.core.cache import BriefCache
from tunery.core.callers import Caller
from tunery.core.errors import ApiError
from tunery.core.ids import digest
from tunery.core.platform import Platform
from tunery.serving import pools
from tunery.serving.models import Target
from tunery.serving.pools import Replica

log = logging.getLogger(__name__)

MAX_REQUESTS_PER_POOL = 512
MAX_REQUESTS_PER_TENANT = 256
MAX_REQUESTS_PER_INFERENCE_KEY = 64
DEMAND_SECONDS = 1.0
POLL_SECONDS = 0.1
# A request that an engine took and then died on may be the cause, so it is not sent again for ever.
MAX_SENDS = 3
MAX_LOADS = 8
TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=5)  # an engine that hangs is stopped by its agent


class Upstream:
    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=TIMEOUT)
        self._replicas: BriefCache[Replica | None] = BriefCache()
        self._in_flight: Counter[str] = Counter()
        self._reporters: dict[str, asyncio.Task[None]] = {}

    async def close(self) -> None:
        for reporter in self._reporters.values():
            reporter.cancel()
        await self._http.close()

    def enter(self, caller: Caller, target: Target) -> None:
        """Count a request as demand on its pool until `leave`. No one caller can take all the places."""
        base = target.base.id
        for owner, limit in _shares(caller).items():
            if self._in_flight[owner] >= limit:
                message = f"You have {limit} requests in progress, which is the limit. Try again shortly."
                raise ApiError(429, message, code="rate_limit_exceeded", retry_after=1)
        if self._in_flight[base] >= MAX_REQUESTS_PER_POOL:
            raise _unavailable(f"{base} has too many requests waiting.")
        self._in_flight.update([base, *_shares(caller)])
        if base not in self._reporters or self._reporters[base].done():
            self._reporters[base] = asyncio.create_task(self._report_demand(base))

    def leave(self, caller: Caller, target: Target) -> None:
        self._in_flight -= Counter([target.base.id, *_shares(caller)])

    async def send(self, cache_owner: str, target: Target, route: str, body: dict[str, Any]) -> aiohttp.ClientResponse:
        """The engine's 200, read to its end unless it is a stream. An engine sees ids, never a user's name."""
        body = {**body, "model": target.adapter.id if target.adapter else target.base.id}
        deadline = time.monotonic() + self._platform.settings.cold_start_seconds
        sends = loads = 0
        while sends < MAX_SENDS and loads < MAX_LOADS:
            replica = await self._replica(target.base.id, deadline)
            body["cache_salt"] = digest(replica.api_key + cache_owner)  # keeps owners' cached prompts apart
            try:
                response = await self._http.post(replica.engine_url + route, json=body, headers=_key(replica))
                if not (response.ok and body["stream"]):
                    await response.read()
                if response.status != 404 or not target.adapter:
                    return await _accepted(response)
                loads += 1
                await self._load(replica, target.adapter.id)
            except (aiohttp.ClientError, TimeoutError) as error:
                if not isinstance(error, aiohttp.ClientConnectorError):
                    sends += 1
                    deadline = time.monotonic() + self._platform.settings.cold_start_seconds
                self._replicas.clear()
                await self._pause(target.base.id, deadline)
        raise _unavailable(f"The engine for {target.base.id} could not answer.")

    async def _replica(self, base: str, deadline: float) -> Replica:
        while not (replica := await self._replicas.get(base, lambda: pools.ready_replica(self._platform.db, base))):
            await self._pause(base, deadline)
        return replica

    async def _pause(self, base: str, deadline: float) -> None:
        if time.monotonic() > deadline:
            failing = await asyncio.to_thread(pools.is_failing, self._platform.db, base)
            state = "keeps failing; the server's log says why" if failing else "is still starting"
            raise _unavailable(f"The engine for {base} {state}.")
        await asyncio.sleep(POLL_SECONDS)

    async def _load(self, replica: Replica, adapter_id: str) -> None:
        async with self._http.put(f"{replica.agent_url}/adapters/{adapter_id}", headers=_key(replica)) as response:
            if response.status == 404:
                raise ApiError(404, "The model has been deleted.", "model", "model_not_found")
            if not response.ok:
                log.error("%s could not be loaded: %s", adapter_id, await response.text())
                response.raise_for_status()

    async def _report_demand(self, base: str) -> None:
        while True:
            try:
                await asyncio.to_thread(pools.report_demand, self._platform.db, base)
            except Exception:
                log.exception("Demand for %s could not be written", base)
            await asyncio.sleep(DEMAND_SECONDS)
            if not self._in_flight[base]:
                return


def _shares(caller: Caller) -> dict[str, int]:
    own = {caller.key_id: MAX_REQUESTS_PER_INFERENCE_KEY} if caller.inference_only else {}
    return {caller.tenant_id: MAX_REQUESTS_PER_TENANT, **own}


def _key(replica: Replica) -> dict[str, str]:
    return {"Authorization": f"Bearer {replica.api_key}"}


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
