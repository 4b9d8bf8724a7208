"""Sends what graders and evaluations ask for: to a model served here, or to an endpoint that the operator allows."""

import asyncio
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import aiohttp
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json, to_json
from yarl import URL

from tunery.accounts.callers import Caller
from tunery.core import destinations
from tunery.core.errors import ApiError
from tunery.core.ids import digest
from tunery.core.platform import Platform
from tunery.graders import verdicts
from tunery.grading import endpoints
from tunery.grading.endpoints import Address
from tunery.schemas.base import explain
from tunery.schemas.calls import CALL_SECONDS, CALL_TRIES, Call, CallReply, EnvironmentCall, ErrorKind, ModelCall
from tunery.schemas.hyperparameters import MAX_SCORE
from tunery.schemas.inference import ChatRequest
from tunery.schemas.tools import ToolCall
from tunery.serving.gateway.service import Gateway

MAX_REPLY_BYTES = 2 * 1024 * 1024
CACHED_VERDICTS = 20_000
CACHE_SECONDS = 86_400
JUDGE_TOKENS = 512
RETRY_SECONDS = 0.5
LONGEST_WAIT_SECONDS = 20
_SERVICES = {"http": "The grader's service", "environment": "The environment's service"}


@dataclass
class _Failure(Exception):
    message: str
    kind: ErrorKind = "model_grader_server_error"
    again: bool = True
    wait: float = 0


class _Message(BaseModel):
    content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int = Field(0, ge=0, lt=2**31)
    completion_tokens: int = Field(0, ge=0, lt=2**31)


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


class Calls:
    """Make it on the event loop. A failure, unless it is a 402, comes back as a reply, and is never cached."""

    def __init__(self, platform: Platform, gateway: Gateway) -> None:
        self._platform = platform
        self._gateway = gateway
        self._loop = asyncio.get_running_loop()
        self._verdicts: OrderedDict[str, tuple[float, CallReply]] = OrderedDict()
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=CALL_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),  # tenants share this session
        )

    async def close(self) -> None:
        await self._http.close()

    def send_from_thread(self, caller: Caller, call: Call) -> CallReply:
        sent = asyncio.run_coroutine_threadsafe(self.send(caller, call), self._loop)
        return sent.result(CALL_TRIES * (CALL_SECONDS + LONGEST_WAIT_SECONDS))

    async def send(self, caller: Caller, call: Call) -> CallReply:
        used = _Usage()
        try:
            address = await asyncio.to_thread(self._address, caller, call)
        except ApiError as error:
            return CallReply(error=error.message, error_kind="model_grader_server_error")
        key = None
        if isinstance(call, ModelCall) and call.expected and not call.fresh:
            key = digest(f"{caller.tenant_id} {address and address.url} {call.model_dump_json()}")
            if key in self._verdicts and time.monotonic() < self._verdicts[key][0]:
                self._verdicts.move_to_end(key)
                return self._verdicts[key][1]
        try:
            async with asyncio.timeout(call.seconds if isinstance(call, EnvironmentCall) else None):
                reply = await self._with_retries(caller, call, address, used)
        except TimeoutError:
            return CallReply(error="The environment's service did not answer in time.", timed_out=True)
        if key and not reply.error:
            self._verdicts[key] = time.monotonic() + CACHE_SECONDS, reply
            if len(self._verdicts) > CACHED_VERDICTS:
                self._verdicts.popitem(last=False)
        tokens = used.prompt_tokens, used.completion_tokens
        if address and address.endpoint_id and any(tokens):
            await asyncio.to_thread(endpoints.count_tokens, self._platform, address.endpoint_id, *tokens)
        return reply.model_copy(update={"input_tokens": tokens[0], "output_tokens": tokens[1]})

    def _address(self, caller: Caller, call: Call) -> Address | None:
        if name := call.endpoint if isinstance(call, ModelCall) else call.service.endpoint:
            with self._platform.db.read() as session:
                return endpoints.address(self._platform, session, caller.tenant_id, name)
        url = None if isinstance(call, ModelCall) else call.service.url
        return Address(destinations.allowed(self._platform.settings, url)) if url else None

    async def _with_retries(self, caller: Caller, call: Call, address: Address | None, used: _Usage) -> CallReply:
        tries = 0
        while True:
            started, tries = time.monotonic(), tries + 1
            try:
                if isinstance(call, ModelCall):
                    reply = await self._ask(caller, call, address, used)
                elif address:
                    content = await self._post(address, address.url, call.body)
                    reply = _score(content) if call.type == "http" else CallReply(text=content.decode(errors="replace"))
                return reply.model_copy(update={"seconds": time.monotonic() - started})
            except _Failure as failure:
                if tries == CALL_TRIES or not failure.again:
                    who = call.model if isinstance(call, ModelCall) else _SERVICES[call.type]
                    kind = failure.kind if isinstance(call, ModelCall) else "other_error"
                    return CallReply(error=f"{who} {failure.message}", error_kind=kind)
                await asyncio.sleep(min(LONGEST_WAIT_SECONDS, max(failure.wait, RETRY_SECONDS * tries**2)))

    async def _ask(self, caller: Caller, call: ModelCall, address: Address | None, used: _Usage) -> CallReply:
        body = _chat_body(call)
        if address:
            base = address.url.path.rstrip("/").removesuffix("/chat/completions")
            content = await self._post(
                address, address.url.with_path(f"{base}/chat/completions", keep_query=True), body
            )
        else:
            content = await self._ask_here(caller, call, body)
        try:
            completion = _Completion.model_validate_json(content)
        except ValidationError as error:
            raise _Failure(f"did not answer with a chat completion: {explain(error.errors())}") from None
        if completion.usage:
            used.prompt_tokens += completion.usage.prompt_tokens
            used.completion_tokens += completion.usage.completion_tokens
        message, finish_reason = completion.choices[0].message, completion.choices[0].finish_reason or "stop"
        if not call.expected:
            text, calls = message.content or message.refusal or "", [each.function for each in message.tool_calls or []]
            return CallReply(text=text, calls=calls, reasoning=message.reasoning or "", finish_reason=finish_reason)
        if message.refusal:
            raise _Failure(f"refused to judge: {message.refusal:.300}", "model_grader_refusal_error", again=False)
        if not (verdict := verdicts.read(message.content or "", call.expected)):
            cut = " It was cut off: raise max_completions_tokens." if finish_reason == "length" else ""
            raise _Failure(
                f"gave no verdict that can be read: {message.content!r:.300}.{cut}", "model_grader_parse_error"
            )
        return verdict

    async def _ask_here(self, caller: Caller, call: ModelCall, body: dict[str, Any]) -> bytes:
        body.pop("reasoning_effort", None)
        body["store"] = False
        if call.expected:
            body.setdefault("max_completion_tokens", JUDGE_TOKENS)
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": verdicts.schema(call.expected)}}
        try:
            async with asyncio.timeout(CALL_SECONDS):
                exchange = await self._gateway.open(caller, ChatRequest.model_validate(body))
                try:
                    answer = await exchange.start()
                finally:
                    exchange.close()
        except ValidationError as error:
            raise _refusal(400, explain(error.errors()).message) from None
        except ApiError as error:
            if error.status == 402:  # no verdict on the grader, so whoever asked to run it hears of it
                raise
            raise _refusal(error.status, error.message, error.retry_after) from None
        except TimeoutError:
            raise _Failure(f"did not answer in {CALL_SECONDS} seconds.") from None
        assert isinstance(answer, bytes)
        return answer

    async def _post(self, address: Address, url: URL, body: dict[str, Any]) -> bytes:
        """A redirect is not followed, since it could lead anywhere."""
        headers = {
            "Content-Type": "application/json",
            **({"Authorization": f"Bearer {address.key}"} if address.key else {}),
        }
        content = bytearray()
        try:
            async with self._http.post(url, data=to_json(body), headers=headers, allow_redirects=False) as response:
                async for chunk in response.content.iter_any():
                    if len(content := content + chunk) > MAX_REPLY_BYTES:
                        raise _Failure(f"answered with more than {MAX_REPLY_BYTES // 2**20} MB.", again=False)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _Failure(f"could not be reached, or did not answer in time ({type(error).__name__}).") from None
        if response.status != 200:
            said, wait = content.decode(errors="replace"), response.headers.get("Retry-After", "")
            said = said.replace(address.key, "[key]") if address.key else said
            raise _refusal(response.status, said, verdicts.number(wait) or 0)
        return bytes(content)


def _chat_body(call: ModelCall) -> dict[str, Any]:
    sampling = call.sampling.model_dump(exclude_none=True)
    if tokens := sampling.pop("max_completions_tokens", None):
        sampling["max_completion_tokens"] = tokens
    # A steady judge gives a cleaner signal, but reasoning models refuse to be given a temperature.
    steady = {} if "reasoning_effort" in sampling else {"temperature": 0}
    messages, tools = (
        [each.model_dump(exclude_none=True) for each in call.messages],
        {"tools": call.tools} if call.tools else {},
    )
    return {"model": call.model, "messages": messages, **tools, **steady, **sampling}


def _refusal(status: int, said: str, wait: float = 0) -> _Failure:
    """Only a refusal of the request itself can be the answer's doing, as when it is too long to judge."""
    kind: ErrorKind = "model_grader_refusal_error" if status in (400, 413, 422) else "model_grader_server_error"
    return _Failure(f"answered {status}: {said:.300}", kind, status in (408, 429) or status >= 500, wait)


def _score(content: bytes) -> CallReply:
    try:
        reply = from_json(content)
        score = reply["score"] if isinstance(reply, dict) else reply
    except (ValueError, KeyError):
        score = ""
    if score is not None and not (isinstance(score, int | float) and abs(score) <= MAX_SCORE):
        said = content[:300].decode(errors="replace")
        raise _Failure(f'must answer {{"score": <a number within ±{MAX_SCORE:g}, or null>}}, not {said!r}')
    return CallReply(numbers=[None if score is None else float(score)])
