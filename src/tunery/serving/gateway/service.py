"""The gateway's entry point: checks a request against caps and rate limits, and resolves its model's name."""

import random
from functools import partial

from tunery.accounts.callers import Caller
from tunery.billing.ledger_writer import LedgerWriter
from tunery.billing.reservations import Reservations
from tunery.catalog import capacity
from tunery.catalog.availability import require_runnable
from tunery.catalog.ranks import require_rank
from tunery.core import changes
from tunery.core.disk import no_room
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.threads import run_for
from tunery.schemas.inference import ChatRequest, InferenceRequest
from tunery.schemas.trainers import split_model
from tunery.serving.gateway.exchange import Exchange
from tunery.serving.gateway.request_billing import RequestBilling
from tunery.serving.gateway.shared_limits import open_limiter
from tunery.serving.gateway.sharing import Sharing
from tunery.serving.gateway.upstream import Upstream
from tunery.serving.models import Route, require_named, resolve_route
from tunery.serving.traffic.recording import Recording

# Far more than real text averages. A longer prompt is refused here, since tokenising it would tie an engine up.
MAX_CHARACTERS_PER_TOKEN = 16


class Gateway:
    """The state that all of one server's inference requests share."""

    def __init__(self, platform: Platform, routes: changes.WatchedCache[Route] | None = None) -> None:
        self.routes = routes or changes.WatchedCache(platform.db)
        self._platform = platform
        self._upstream = Upstream(platform)
        self._ledger = LedgerWriter(platform.db)
        self._limiter = open_limiter(platform.db)
        self._reservations = Reservations(platform.db)
        self._sharing = Sharing(platform.settings)

    async def close(self) -> None:
        await self._sharing.close()
        await self._upstream.close()
        await self._ledger.close()

    async def open(
        self, caller: Caller, request: InferenceRequest, billing_key: str | None = None, billed_as: str | None = None
    ) -> Exchange:
        """Admit a request, and return the `Exchange` that will answer it. The caller must close the exchange.

        Of a tenant's requests with the same `billing_key`, only the first to be charged is paid for.
        `billed_as` is the model that usage lists the request under, if not the one that answers it.
        """
        self._ledger.require_writable()
        require_named(caller, request.model)
        await self._reservations.check(caller)
        await self._limiter.admit_everywhere(caller.limits)
        look_up = partial(self._resolve, caller.tenant_id, request.model)
        owner = (caller.tenant_id, "lookups")
        if split_model(request.model):
            # A trainer's name skips the cache. Once any server has reported a step as done, that step must answer.
            route = await run_for(owner, look_up)
        else:
            topics_of = partial(_topics, caller.tenant_id)
            route = await self.routes.get((caller.tenant_id, request.model), look_up, topics_of, owner)
        target = route.pick(random.random()).answering
        caller.require_base_model(target.base.id)
        size = max(request.prompt_sizes)
        if size > MAX_CHARACTERS_PER_TOKEN * target.base.context_length:
            message = (
                f"The prompt has {size:,} characters or token ids, "
                f"which is far beyond the model's context of {target.base.context_length} tokens."
            )
            raise ApiError(400, message, code="context_length_exceeded")
        billing = RequestBilling(self._ledger, self._reservations, caller, target, billing_key, billed_as)
        recording = None
        if caller.stores_traffic and request.store is not False and isinstance(request, ChatRequest):
            if not (self._platform.db.is_sqlite and self._platform.disk.is_low):
                recording = Recording(self._platform.db, caller.tenant_id, request, target.name)
            elif request.store:
                raise no_room()
        elif request.store:
            raise ApiError(
                400, "store: only chat completions are stored, once you have run `tunery traffic enable`", "store"
            )
        return Exchange(self._upstream, billing, self._limiter, self._sharing, caller, target, request, recording)

    def _resolve(self, tenant_id: str, name: str) -> Route:
        with self._platform.db.read() as session:
            route = resolve_route(session, tenant_id, name)
        for target in filter(None, (route.main, route.canary)):
            require_runnable(self._platform, target.base)
            if not target.answering.deployment:
                require_rank(self._platform.settings, target.rank, "model")
                # This raises if no replica of the shared pool could ever start.
                capacity.plan_replica(self._platform.settings, target.base, shared=True)
        return route


def _topics(tenant_id: str, route: Route) -> tuple[str, ...]:
    """Return the topics of the change log that make a cached route out of date.

    The log does not say when a deployment goes down, so a route to one has no topics and is looked up each second.
    """
    if any(target and target.deployment for target in (route.main, route.canary)):
        return ()
    return changes.CATALOG, changes.models_of(tenant_id)
