"""Passes inference requests on to a shared vLLM, each in its tenant's turn.

It runs in the agent, because that is the one place that sees the requests of every gateway.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress

import aiohttp
from aiohttp import web
from pydantic_core import from_json, to_json

from tunery.engine.abandoning import Abandonable
from tunery.engine.http import error_response, tenant_of
from tunery.engine.replica.adapters import Adapters
from tunery.engine.replica.vllm_choices import (
    ChoiceError,
    JoinedStream,
    Json,
    choices_of,
    estimated_tokens,
    event,
    prompts_of,
)
from tunery.engine.replica.vllm_turns import BLOCK_TOKENS, Turn, VllmLimits, VllmTurns
from tunery.schemas.models import CatalogEntry

NO_TIMEOUT = aiohttp.ClientTimeout(total=None)  # an engine that hangs is stopped by the agent
MAX_EVENT_BYTES = 2**21  # a stream's first event may list the token ids of a whole prompt
MAX_SENDS = 3  # how often a request is sent if its adapter is evicted each time just before


class VllmProxy:
    """The handlers of vLLM's two inference routes. A reply's headers are sent only once its turn has come."""

    def __init__(
        self, engine: aiohttp.ClientSession, adapters: Adapters, base: CatalogEntry, limits: VllmLimits
    ) -> None:
        self._engine = engine
        self._adapters = adapters
        self._base = base
        self._limits = limits
        self._turns = VllmTurns(limits)
        self._abandonable = Abandonable()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", self._generate),
            web.post("/v1/completions", self._generate),
            self._abandonable.route(),
        ]

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        body = from_json(await request.read())
        model = body["model"]
        # An evicted adapter is loaded only in its request's turn. Loaded now, it could be evicted again before then.
        if model != self._base.id and not self._adapters.has_files(model):
            return error_response(404, f"The model `{model}` does not exist.", "model")
        parts = self._split(body, tenant_of(request, body))
        turns = [turn for turn, _ in parts]
        self._turns.add(turns)
        try:
            return await (self._join(request, body, parts) if len(parts) > 1 else self._relay(request, body, turns[0]))
        except aiohttp.ClientError:
            # A gateway takes a cut connection to mean that the engine has died, and tries another replica.
            if request.transport:
                request.transport.close()
            return web.Response(status=503)
        finally:
            self._turns.end(turns)

    def _split(self, body: Json, tenant: str) -> list[tuple[Turn, Json]]:
        """Return the requests to send to vLLM, each with its turn. A stream has one for each choice."""
        # On a CPU the base model is served as an adapter too (see `commands.py`).
        adapter = body["model"] if body["model"] != self._base.id or self._base.hardware.device == "cpu" else None
        prompts = prompts_of(body)
        if not body.get("stream"):  # only a gateway of the previous release asks for a whole answer
            return [(Turn(tenant, adapter, len(prompts) * body.get("n", 1), long_prefill=False), body)]
        long_prompt_tokens = self._limits.long_prompt_tokens
        parts = []
        for prompt in prompts:
            first_choice, *other_choices = choices_of(prompt)
            first = Turn(tenant, adapter, 1, estimated_tokens(prompt) >= long_prompt_tokens)
            parts.append((first, first_choice))
            for choice in other_choices:  # each finds all but the prompt's last block in the prefix cache
                parts.append((Turn(tenant, adapter, 1, long_prompt_tokens <= BLOCK_TOKENS, after=first), choice))
        return parts

    async def _relay(self, request: web.Request, body: Json, turn: Turn) -> web.StreamResponse:
        """Send the request in one piece, and pass vLLM's reply on as it is."""
        async with self._send(request.path, body, turn) as reply:
            response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
            await response.prepare(request)
            async for data in reply.content.iter_any():
                self._turns.prefilled(turn)
                await response.write(data)
            return response

    async def _join(self, request: web.Request, body: Json, choices: list[tuple[Turn, Json]]) -> web.StreamResponse:
        """Send each choice in its own turn, and reply with one stream."""
        stream = JoinedStream(body.get("n", 1))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        # vLLM renders each choice's prompt anew, on threads that all tenants share, so the choices are sent one by one.
        rendering = asyncio.Lock()
        abandoned = False

        async def relay_choice(index: int, turn: Turn, choice: Json) -> None:
            with suppress(asyncio.CancelledError):  # stopping one choice must not stop the others
                async with self._send(request.path, choice, turn, rendering) as reply:
                    if not reply.ok:
                        raise ChoiceError(reply.status, await reply.read())
                    await response.prepare(request)
                    async for line in reply.content:
                        self._turns.prefilled(turn)
                        if data := stream.event(index, line):
                            await response.write(data)
                            if abandoned:
                                break
            self._turns.end([turn])

        async def abandon() -> int:
            nonlocal abandoned
            abandoned = True
            begun = [turn for turn, _ in choices if turn.begun.is_set() and not turn.after]
            stopped = []
            for task, (turn, _) in zip(tasks, choices, strict=True):
                if not (turn in begun and turn.prefilling):
                    task.cancel()
                    stopped.append(turn)
            self._turns.end(stopped)
            return len(begun)

        tasks: list[asyncio.Task[None]] = []
        try:
            if len(prompts_of(body)) > 1:
                await self._check(request.path, body, choices[0][0])
            tasks = [asyncio.create_task(relay_choice(index, *choice)) for index, choice in enumerate(choices)]
            with self._abandonable.offering(request, abandon):
                await asyncio.gather(*tasks)
            ending = b"" if abandoned else stream.ending()
        except ChoiceError as error:
            if not response.prepared:
                return web.Response(status=error.status, body=error.body, content_type="application/json")
            ending = event(error.body)
        finally:
            for task in tasks:
                task.cancel()
        await response.write(ending)
        return response

    async def _check(self, path: str, body: Json, turn: Turn) -> None:
        """Raise if vLLM refuses any of a request's prompts, so that it is refused before a part has been answered.

        vLLM checks them all before it sends its headers, and drops the request when the connection closes after that.
        """
        async with self._send(path, body | {"n": 1}, turn) as reply:
            if not reply.ok:
                raise ChoiceError(reply.status, await reply.read())

    @asynccontextmanager
    async def _send(
        self, path: str, body: Json, turn: Turn, rendering: asyncio.Lock | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Wait for the turn, and give vLLM's reply. An adapter that was evicted meanwhile is loaded again.

        `rendering` is held until vLLM sends its headers, which it does as soon as it has rendered the prompt.
        """
        await turn.begun.wait()
        headers = {"Content-Type": "application/json"}
        for sends in range(1, MAX_SENDS + 1):
            async with rendering or nullcontext():
                if body["model"] != self._base.id:
                    await self._adapters.use(body["model"], turn.tenant)
                data = to_json(body | {"priority": turn.priority})
                reply = await self._engine.post(
                    path, data=data, headers=headers, timeout=NO_TIMEOUT, read_bufsize=MAX_EVENT_BYTES
                )
            async with reply:
                if reply.status != 404 or sends == MAX_SENDS:
                    yield reply
                    return
