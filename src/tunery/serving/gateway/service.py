"""The gateway: it admits a request and resolves its model's name."""

import asyncio
import random
from functools import partial

from tunery.accounts.callers import Caller
from tunery.billing.ledger import LedgerWriter
from tunery.billing.reservations import Reservations
from tunery.catalog import capacity
from tunery.catalog import service as catalog
from tunery.core.cache import BriefCache
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.schemas.inference import ChatRequest, InferenceRequest
from tunery.schemas.trainers import split_model
from tunery.serving.gateway.exchange import Exchange
from tunery.serving.gateway.rate_limits import RateLimiter
from tunery.serving.gateway.request_billing import Tab
from tunery.serving.gateway.upstream import Upstream
from tunery.serving.models import Route, require_named, resolve_route
from tunery.serving.traffic.recording import Recording

# Far more than real text has. A longer prompt is refused here, since tokenising it would tie an engine up.
MAX_CHARACTERS_PER_TOKEN = 16


class Gateway:
    def __init__(self, platform: Platform, routes: BriefCache[Route] | None = None) -> None:
        self.routes = routes or BriefCache()
        self._platform = platform
        self._upstream = Upstream(platform)
        self._ledger = LedgerWriter(platform.db)
        self._limiter = RateLimiter()
        self._reservations = Reservations(platform.db)

    async def close(self) -> None:
        await self._upstream.close()
        await self._ledger.close()

    async def open(self, caller: Caller, request: InferenceRequest) -> Exchange:
        """Whoever opens an exchange must close it."""
        require_named(caller, request.model)
        await self._reservations.check(caller)
        self._limiter.admit(caller.limits)
        look_up = partial(self._resolve, caller.tenant_id, request.model)
        if split_model(request.model):  # a step that any server has reported done must be the one that answers
            route = await asyncio.to_thread(look_up)
        else:
            route = await self.routes.get((caller.tenant_id, request.model), look_up)
        target = route.pick(random.random()).answering
        caller.require_base(target.base.id)
        if (size := max(request.prompt_sizes)) > MAX_CHARACTERS_PER_TOKEN * target.base.context_length:
            message = (
                f"The prompt's length of {size:,} is beyond the model's context of {target.base.context_length} tokens."
            )
            raise ApiError(400, message, code="context_length_exceeded")
        tab, recording = Tab(self._ledger, self._reservations, caller, target), None
        if caller.stores_traffic and request.store is not False and isinstance(request, ChatRequest):
            recording = Recording(self._platform.db, caller.tenant_id, request, target.name)
        elif request.store:
            raise ApiError(400, "store: only chats are stored, and only after: tunery traffic enable", "store")
        return Exchange(self._upstream, tab, self._limiter, caller, target, request, recording)

    def _resolve(self, tenant_id: str, name: str) -> Route:
        with self._platform.db.read() as session:
            route = resolve_route(session, tenant_id, name)
        for target in filter(None, (route.main, route.canary)):
            catalog.require_runnable(self._platform, target.base)
            if not target.answering.deployment:
                capacity.plan_replica(self._platform.settings, target.base, shared=True)  # or no replica could start
        return route
