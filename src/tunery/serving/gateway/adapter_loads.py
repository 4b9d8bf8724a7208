"""Asks a replica's agent to load an adapter. An adapter that cannot be loaded fails only the requests that name it."""

import logging
import time
from typing import Any

import aiohttp

from tunery.core import metrics
from tunery.core.errors import ApiError
from tunery.schemas.attempts import ADAPTER_REFUSED, DATA_DAMAGED, RANK_TOO_HIGH
from tunery.serving.adapters.tables import AdapterRow
from tunery.serving.gateway.balancer import Balancer
from tunery.serving.pools.replicas import Replica

log = logging.getLogger(__name__)

REMEMBER_SECONDS = 2.0  # how long a failed load answers for its adapter, so that repeated requests reach no replica


class AdapterLoads:
    """One gateway's requests to the agents, and the loads that have just failed."""

    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http
        self._failures: dict[str, tuple[float, ApiError]] = {}  # by adapter: when to forget the error, and the error

    def refuse_if_failing(self, adapter_id: str | None) -> None:
        """Raise the error of the adapter's last load, if that has just failed."""
        if adapter_id in self._failures:
            forget_at, error = self._failures[adapter_id]
            if time.monotonic() < forget_at:
                raise ApiError(error.status, error.message, error.param, error.code, error.retry_after)

    async def load(self, balancer: Balancer, replica: Replica, adapter: AdapterRow) -> None:
        """Have the replica load an adapter.

        Raise `ApiError` if the fault is the adapter's, and `aiohttp.ClientError` if it is the replica's.
        """
        url = f"{replica.agent_url}/adapters/{adapter.id}"
        body = {"idle_seconds": balancer.idle_seconds(replica), "tenant_id": adapter.tenant_id, "rank": adapter.rank}
        async with self._http.put(url, json=body, headers={"Authorization": f"Bearer {replica.api_key}"}) as response:
            if response.status == 404:
                raise ApiError(404, "The model has been deleted.", "model", "model_not_found")
            if response.status in (409, 503):
                self._note_failure(adapter, (await response.json())["error"])
                self.refuse_if_failing(adapter.id)
            if not response.ok:
                log.error("%s could not be loaded: %s", adapter.id, await response.text())
                response.raise_for_status()
            balancer.note_loaded(replica, (await response.json())["loaded"])

    def _note_failure(self, adapter: AdapterRow, reply: dict[str, Any]) -> None:
        now = time.monotonic()
        self._failures = {name: failure for name, failure in self._failures.items() if now < failure[0]}
        if adapter.id not in self._failures:
            log.error("%s of %s could not be loaded: %s", adapter.id, adapter.tenant_id, reply["message"])
            metrics.ADAPTER_LOAD_FAILURES.labels(reply["code"]).inc()
        self._failures[adapter.id] = (now + REMEMBER_SECONDS, _error_for_owner(adapter, reply))


def _error_for_owner(adapter: AdapterRow, reply: dict[str, Any]) -> ApiError:
    """Turn an agent's error into the caller's. What an engine says may name paths, so it goes only to the log."""
    failed = f"The model {adapter.model} cannot be loaded"
    if reply["code"] == DATA_DAMAGED:
        return ApiError(409, f"{failed}. {reply['message']}", "model", DATA_DAMAGED)
    if reply["code"] == ADAPTER_REFUSED:
        message = f"{failed}, because the engine refuses its weights. Ask the operator, whose log says why."
        return ApiError(409, message, "model", ADAPTER_REFUSED)
    cause = reply["message"] if reply["code"] == RANK_TOO_HIGH else "its weights could not be fetched"
    return ApiError(503, f"{failed}, because {cause}. Try again shortly.", code="model_unavailable", retry_after=5)
