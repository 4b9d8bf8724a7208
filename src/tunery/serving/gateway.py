"""The gateway: it resolves a model's name, relays the engine's answer and meters it."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import aiohttp
from pydantic_core import from_json, to_json

from tunery.billing.ledger import Charge, LedgerWriter
from tunery.core import catalog
from tunery.core.cache import BriefCache
from tunery.core.callers import Caller
from tunery.core.errors import ApiError
from tunery.core.ids import new_id
from tunery.core.platform import Platform
from tunery.schemas.base import error_body
from tunery.schemas.inference import ChatRequest, InferenceRequest, StreamOptions
from tunery.serving.models import Route, Target, require_named, resolve_route
from tunery.serving.rate_limits import RateLimiter
from tunery.serving.tally import TokenTally
from tunery.serving.upstream import Upstream

log = logging.getLogger(__name__)

# Far more than real text has. A longer prompt is refused here, since tokenising it would tie an engine up.
MAX_CHARACTERS_PER_TOKEN = 16
ABANDONED_TOKENS = 256


class Gateway:
    def __init__(self, platform: Platform) -> None:
        self.routes: BriefCache[Route] = BriefCache()
        self._platform = platform
        self._upstream = Upstream(platform)
        self._ledger = LedgerWriter(platform.db)
        self._limiter = RateLimiter()

    async def close(self) -> None:
        await self._upstream.close()
        await self._ledger.close()

    async def open(self, caller: Caller, request: InferenceRequest) -> "Exchange":
        """Whoever opens an exchange must close it."""
        require_named(caller, request.model)
        self._limiter.admit(caller.limits)
        route = await self.routes.get(
            (caller.tenant_id, request.model), lambda: self._resolve(caller.tenant_id, request.model)
        )
        target = route.pick(random.random())
        caller.require_base(target.base.id)
        if (size := max(request.prompt_sizes)) > MAX_CHARACTERS_PER_TOKEN * target.base.context_length:
            message = (
                f"The prompt's length of {size:,} is beyond the model's context of {target.base.context_length} tokens."
            )
            raise ApiError(400, message, code="context_length_exceeded")
        return Exchange(self._upstream, self._ledger, self._limiter, caller, target, request)

    def _resolve(self, tenant_id: str, name: str) -> Route:
        with self._platform.db.read() as session:
            route = resolve_route(session, tenant_id, name)
        for target in filter(None, (route.main, route.canary)):
            catalog.require_runnable(self._platform, target.base)
        return route


class Exchange:
    """One request and its answer. Its usage is durable before the answer's last byte is sent."""

    def __init__(
        self,
        upstream: Upstream,
        ledger: LedgerWriter,
        limiter: RateLimiter,
        caller: Caller,
        target: Target,
        request: InferenceRequest,
    ) -> None:
        upstream.enter(caller, target)
        self._upstream = upstream
        self._ledger = ledger
        self._limiter = limiter
        self._caller = caller
        self._target = target
        self._request = request
        self._chat = isinstance(request, ChatRequest)
        self._id = new_id("chatcmpl-" if self._chat else "cmpl-")
        self._response: aiohttp.ClientResponse | None = None
        self._tally = TokenTally(request.n)
        self._billed = False

    async def start(self) -> bytes | AsyncIterator[bytes]:
        """The whole answer, or its server-sent events."""
        body = self._request.model_dump(exclude={"stream_options"}, exclude_unset=True)
        body |= {"stream": self._request.stream, "temperature": self._request.temperature}
        if self._request.stream:
            # Usage on every chunk is what lets a stream that the client drops be billed for its part.
            body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        route = "/v1/chat/completions" if self._chat else "/v1/completions"
        # Whoever holds an inference key is a stranger to the tenant's other customers.
        cache_owner = self._caller.key_id if self._caller.inference_only else self._caller.tenant_id
        try:
            self._response = await self._upstream.send(cache_owner, self._target, route, body)
        except asyncio.CancelledError:
            # The client left with nothing, so there is no bill, but the engine's work still counts as a rate.
            sizes = self._request.prompt_sizes
            self._limiter.spend(
                self._caller.limits, "tokens", sum(sizes) // 4 + ABANDONED_TOKENS * self._request.n * len(sizes)
            )
            raise
        if self._request.stream:
            return self._events(self._response)
        answer = await self._response.json(loads=from_json)
        self._tally.note_whole(answer)
        await self._bill()
        return to_json(self._relabel(answer))

    def close(self) -> None:
        """Stop the engine if it is still writing, and bill what was sent. It never waits, so it cannot be cut short."""
        if self._response:
            self._response.close()
        if self._response and not self._billed:
            self._bill()
        self._upstream.leave(self._caller, self._target)

    async def _events(self, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        options = self._request.stream_options or StreamOptions()
        last = _event(error_body(503, "The engine stopped in the middle of the answer. Try again."))
        with suppress(aiohttp.ClientError, TimeoutError):
            async for line in response.content:
                if line.startswith(b"data: [DONE]"):
                    last = b"data: [DONE]\n\n"
                elif line.startswith(b"data: "):
                    if "error" in (chunk := from_json(line[6:])):
                        log.error("An engine failed in the middle of %s: %.500s", self._id, chunk)
                        break
                    self._tally.note_chunk(chunk)
                    if chunk["choices"] and not (options.include_usage and options.continuous_usage_stats):
                        chunk["usage"] = None
                    if chunk["choices"] or options.include_usage:
                        yield _event(self._relabel(chunk))
        await self._bill()
        yield last

    def _relabel(self, body: dict[str, Any]) -> dict[str, Any]:
        return {
            **body,
            "id": self._id,
            "model": self._request.model if self._caller.inference_only else self._target.name,
        }

    def _bill(self) -> asyncio.Future[None]:
        used, self._billed = self._tally.used(), True
        caller, prices = self._caller, self._target.base.prices
        self._limiter.spend(caller.limits, "tokens", sum(used.values()))
        return self._ledger.record(
            [
                Charge(caller.tenant_id, meter, self._id, n, getattr(prices, meter), self._target.name, caller.key_id)
                for meter, n in used.items()
            ]
        )


def _event(body: object) -> bytes:
    return b"data: " + to_json(body) + b"\n\n"
