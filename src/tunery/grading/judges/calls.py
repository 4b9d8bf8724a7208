"""Sends the outgoing calls of graders, evaluations and environments, which have no network and no keys themselves.

There are three kinds of call:
- To a model: a judge (a model that grades an answer), or a model whose answers are being evaluated or audited. A model
  that Tunery serves is reached through the gateway, and any other through a saved endpoint.
- To the tenant's own service behind an http grader.
- To the tenant's own service behind an http environment.

An outside address must be one that the operator allows. `formats.py` builds the requests and reads the responses.
"""

import asyncio
import time
from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import aiohttp
from pydantic import ValidationError
from pydantic_core import to_json
from yarl import URL

from tunery.accounts.callers import Caller, JobStep
from tunery.answers.layout import Layout
from tunery.catalog.model_tokenizer import ModelTokenizer
from tunery.core.errors import ApiError
from tunery.core.ids import digest
from tunery.core.platform import Platform
from tunery.core.threads import run_for
from tunery.graders import verdicts
from tunery.grading.judges import endpoints
from tunery.grading.judges.endpoints import Address
from tunery.grading.judges.formats import CallError, Usage, chat_body, read_completion, read_score, status_error
from tunery.schemas.base import explain
from tunery.schemas.calls import CALL_SECONDS, CALL_TRIES, Call, CallReply, EnvironmentCall, ModelCall
from tunery.schemas.graders import Service
from tunery.schemas.inference import ChatRequest
from tunery.serving.gateway.service import Gateway
from tunery.serving.models import resolve

MAX_REPLY_BYTES = 2 * 1024 * 1024
MAX_CACHED_VERDICTS = 20_000
CACHE_SECONDS = 86_400
DEFAULT_JUDGE_TOKENS = 512
RETRY_SECONDS = 0.5
MAX_RETRY_SECONDS = 20
_SERVICE_NAMES = {"http": "The grader's service", "environment": "The environment's service"}


@dataclass(frozen=True)
class CachedVerdict:
    reply: CallReply
    expires_at: float
    billed_to: JobStep | None  # set if its tokens are refunded should that step be lost

    def may_answer(self, caller: Caller) -> bool:
        """Return whether the verdict may be reused. One that may be refunded serves only steps that share its fate."""
        if time.monotonic() >= self.expires_at:
            return False
        if not self.billed_to:
            return True
        step = caller.job_step
        return bool(step and step.attempt_id == self.billed_to.attempt_id and step.number >= self.billed_to.number)


def _threads_of(caller: Caller) -> tuple[str, str]:
    """Return the owner of the threads for a tenant's calls, which do not wait behind the tenant's own requests."""
    return caller.tenant_id, "calls"


class CallSender:
    """Sends calls, retries them, and caches judges' verdicts. Create it while the event loop is running."""

    def __init__(self, platform: Platform, gateway: Gateway) -> None:
        self._platform = platform
        self._gateway = gateway
        self.loop = asyncio.get_running_loop()
        self._verdicts: OrderedDict[str, CachedVerdict] = OrderedDict()  # the least recently used comes first
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=CALL_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),  # tenants share this session, so it must keep no cookies
        )

    async def close(self) -> None:
        await self._http.close()

    def send_from_thread(self, caller: Caller, call: Call) -> Future[CallReply]:
        """Start `send` on the event loop. Cancelling the future stops the call."""
        return asyncio.run_coroutine_threadsafe(self.send(caller, call), self.loop)

    async def send(self, caller: Caller, call: Call) -> CallReply:
        """Send a call on the caller's behalf, or answer it from the cache of verdicts.

        A failure is returned as a reply with `error` set, and is never cached. But if Tunery's own gateway refuses
        because the caller may not spend more, or because it cannot bill, that error is raised.
        """
        usage = Usage()
        try:
            address = await self._destination(caller, call)
        except ApiError as error:
            return CallReply(error=error.message, error_kind="model_grader_server_error")
        cache_key = None
        if isinstance(call, ModelCall) and call.expected and not call.fresh:
            cache_key = digest(f"{caller.tenant_id} {address and address.url} {call.model_dump_json()}")
            cached = self._verdicts.get(cache_key)
            if cached and cached.may_answer(caller):
                self._verdicts.move_to_end(cache_key)
                return cached.reply
        try:
            async with asyncio.timeout(call.seconds if isinstance(call, EnvironmentCall) else None):
                reply = await self._send_with_retries(caller, call, address, usage)
        except TimeoutError:
            return CallReply(error="The environment's service did not answer in time.", timed_out=True)
        if cache_key and not reply.error:
            billed_to = None if address else caller.job_step  # an outside judge is not billed here
            self._verdicts[cache_key] = CachedVerdict(reply, time.monotonic() + CACHE_SECONDS, billed_to)
            if len(self._verdicts) > MAX_CACHED_VERDICTS:
                self._verdicts.popitem(last=False)
        tokens = {"input_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens}
        if address and address.endpoint_id and any(tokens.values()):
            await run_for(
                _threads_of(caller), partial(endpoints.add_usage, self._platform, address.endpoint_id, **tokens)
            )
        if isinstance(call, ModelCall) and reply.token_ids and not address:
            reply.raw_text = await run_for(_threads_of(caller), partial(self._raw_text, caller, call, reply))
        return reply.model_copy(update=tokens)

    def _raw_text(self, caller: Caller, call: ModelCall, reply: CallReply) -> str:
        """Return all that one of Tunery's models wrote, from before the gateway took reasoning and calls out of it."""
        with self._platform.db.read() as session:
            target = resolve(session, caller.tenant_id, call.model)
        if Layout.of(target.base, target.thinking, call.tools).is_plain:
            return reply.text
        return ModelTokenizer(self._platform.settings, target.base).decode(reply.token_ids)

    async def address(self, caller: Caller, service: Service) -> Address:
        """Return the address of one of the caller's services, or raise ApiError if it may not be called."""
        look_up = partial(endpoints.service_address, self._platform, caller.tenant_id, service)
        return await run_for(_threads_of(caller), look_up)

    async def _destination(self, caller: Caller, call: Call) -> Address | None:
        """Return where the call goes, or None if it is for a model that Tunery serves."""
        if not isinstance(call, ModelCall):
            return await self.address(caller, call.service)
        return await self.address(caller, Service(endpoint=call.endpoint)) if call.endpoint else None

    async def _send_with_retries(self, caller: Caller, call: Call, address: Address | None, usage: Usage) -> CallReply:
        """Try the call up to `CALL_TRIES` times. The tokens of every try are added to `usage`."""
        tries = 0
        while True:
            tries += 1
            started = time.monotonic()
            try:
                if isinstance(call, ModelCall):
                    reply = read_completion(await self._call_model(caller, call, address), call, usage)
                elif address:
                    content = await self.request(address, address.url, call.body)
                    if call.type == "http":
                        reply = read_score(content)
                    else:
                        reply = CallReply(text=content.decode(errors="replace"))
                return reply.model_copy(update={"seconds": time.monotonic() - started})
            except CallError as error:
                if tries == CALL_TRIES or not error.retryable:
                    if isinstance(call, ModelCall):
                        return CallReply(error=f"{call.model} {error.message}", error_kind=error.kind)
                    return CallReply(error=f"{_SERVICE_NAMES[call.type]} {error.message}", error_kind="other_error")
                await asyncio.sleep(min(MAX_RETRY_SECONDS, max(error.retry_after, RETRY_SECONDS * tries**2)))

    async def _call_model(self, caller: Caller, call: ModelCall, address: Address | None) -> bytes:
        """Return the JSON of the model's chat completion."""
        if not address:
            return await self._call_gateway(caller, call)
        base_path = address.url.path.rstrip("/").removesuffix("/chat/completions")
        url = address.url.with_path(f"{base_path}/chat/completions", keep_query=True)
        return await self.request(address, url, chat_body(call))

    async def _call_gateway(self, caller: Caller, call: ModelCall) -> bytes:
        """Call a model that Tunery serves. A judge's answer is constrained to the JSON schema of a verdict."""
        body = chat_body(call)
        body.pop("reasoning_effort", None)
        body["store"] = False
        if call.with_tokens:
            body["return_token_ids"] = True
        if call.expected:
            body.setdefault("max_completion_tokens", DEFAULT_JUDGE_TOKENS)
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": verdicts.schema(call.expected)}}
        try:
            async with asyncio.timeout(CALL_SECONDS) as time_limit:
                exchange = await self._gateway.open(caller, ChatRequest.model_validate(body))
                client_left = False
                try:
                    answer = await exchange.start()
                except asyncio.CancelledError:
                    # A workload's call is free if its attempt's end cuts it off, as the next attempt pays for it.
                    client_left = time_limit.expired() or not caller.job_id
                    raise
                finally:
                    exchange.close(client_left)
        except ValidationError as error:
            raise status_error(400, explain(error.errors()).message) from None
        except ApiError as error:
            # A limit on spending or a fault in billing is not the grader's failure, so tell whoever ran the grader.
            if error.status == 402 or error.code == "billing_unavailable":
                raise
            raise status_error(error.status, error.message, error.retry_after) from None
        except TimeoutError:
            raise CallError(f"did not answer in {CALL_SECONDS} seconds.") from None
        assert isinstance(answer, bytes)
        return answer

    async def request(self, address: Address, url: URL, body: dict[str, Any] | None = None) -> bytes:
        """POST JSON, or GET if there is none, and return the response's body.

        A redirect is not followed, since it could lead anywhere.
        """
        headers = {"Content-Type": "application/json"} | address.headers
        method, data = ("GET", None) if body is None else ("POST", to_json(body))
        content = bytearray()
        try:
            async with self._http.request(method, url, data=data, headers=headers, allow_redirects=False) as response:
                async for chunk in response.content.iter_any():
                    content += chunk
                    if len(content) > MAX_REPLY_BYTES:
                        raise CallError(f"answered with more than {MAX_REPLY_BYTES // 2**20} MB.", retryable=False)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise CallError(f"could not be reached, or did not answer in time ({type(error).__name__}).") from None
        if response.status != 200:
            text = address.without_key(content.decode(errors="replace"))
            raise status_error(response.status, text, verdicts.number(response.headers.get("Retry-After", "")) or 0)
        return bytes(content)
