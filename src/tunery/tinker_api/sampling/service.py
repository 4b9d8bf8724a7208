"""Runs sample requests through the gateway, in the background, and ends their futures.

A request that the gateway would turn away for now, as at a rate limit or while an engine starts, waits its turn here.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from sqlalchemy.exc import SQLAlchemyError

from tunery.accounts.callers import Caller
from tunery.core.errors import ApiError
from tunery.core.ids import new_id
from tunery.core.platform import Platform
from tunery.core.threads import run_for
from tunery.schemas.tinker import Future
from tunery.schemas.tinker_sampling import SampleRequest
from tunery.schemas.token_completions import TokenCompletionRequest
from tunery.serving.gateway.service import Gateway
from tunery.serving.gateway.upstream import MAX_REQUESTS_PER_INFERENCE_KEY, MAX_REQUESTS_PER_TENANT, PoolNotReadyError
from tunery.tinker_api.futures.waiting import FutureWaiter
from tunery.tinker_api.sampling import completions, queue
from tunery.tinker_api.tables import FutureRow
from tunery.tinker_api.wire.samples import write_part

log = logging.getLogger(__name__)
Result = TypeVar("Result")

# Samples take at most half of the places that the gateway allows a caller, which leaves some for its other requests.
TURNS_PER_TENANT = MAX_REQUESTS_PER_TENANT // 2
TURNS_PER_INFERENCE_KEY = MAX_REQUESTS_PER_INFERENCE_KEY // 2
RENEW_SECONDS = 5.0
MAX_START_SECONDS = 3600  # how long a sample waits for an engine that is starting, or has no place for it
MAX_PAUSE_SECONDS = 10


class Samples:
    """The sample requests that one server holds. One that waits for its turn takes no memory but its task."""

    def __init__(self, platform: Platform, gateway: Gateway, waiter: FutureWaiter) -> None:
        self._platform = platform
        self._gateway = gateway
        self._waiter = waiter
        self._server_id = new_id("server-")
        self._tasks: dict[str, asyncio.Task[None]] = {}  # by future id
        self._cancelled: set[str] = set()  # the futures whose clients gave up, and so pay for what was begun
        self._turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._renewing: asyncio.Task[None] | None = None

    async def close(self) -> None:
        """Stop all samples without billing those in progress, and leave them to the next server."""
        held = list(self._tasks.values())
        tasks = [*held, self._renewing] if self._renewing else held
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if held:
            with suppress(SQLAlchemyError):  # the holds then run out by themselves
                await asyncio.to_thread(queue.release, self._platform, self._server_id)

    async def submit(self, caller: Caller, request: SampleRequest) -> Future:
        """Queue a request, and return its future. A repeated request gets the same future, and starts nothing."""
        future_id = queue.future_id_of(request)
        if await run_for(
            (caller.tenant_id, "futures"), partial(queue.add, self._platform, caller, request, self._server_id)
        ):
            self._start(caller, future_id)
        sequence_ids = [f"{future_id}-{index}" for index in range(request.num_samples)]
        return Future(request_id=future_id, sample_sequence_ids=sequence_ids)

    async def take_over_if_lapsed(self, caller: Caller, future: FutureRow) -> None:
        """Run a sample here if the server that held it has gone."""
        if not future.hold_has_lapsed:
            return
        if await self._in_thread(caller, partial(queue.take_over, self._platform, future.id, self._server_id)):
            self._start(caller, future.id)

    async def cancel(self, caller: Caller, future_id: str) -> None:
        """End a sample. Another server that holds it finds out when it next renews its holds."""
        if await self._in_thread(caller, partial(queue.cancel, self._platform, caller, future_id)):
            self._stop(future_id)
            self._waiter.wake(caller.tenant_id, future_id)

    def _start(self, caller: Caller, future_id: str) -> None:
        if future_id not in self._tasks:
            task = self._tasks[future_id] = asyncio.create_task(self._run(caller, future_id))
            task.add_done_callback(lambda _: self._forget(future_id))
        if not self._renewing or self._renewing.done():
            self._renewing = asyncio.create_task(self._renew())

    def _stop(self, future_id: str) -> None:
        if task := self._tasks.get(future_id):
            self._cancelled.add(future_id)
            task.cancel()

    def _forget(self, future_id: str) -> None:
        del self._tasks[future_id]
        self._cancelled.discard(future_id)

    async def _renew(self) -> None:
        while self._tasks:
            await asyncio.sleep(RENEW_SECONDS)
            future_ids = list(self._tasks)
            try:
                held = await run_for("sample holds", partial(queue.renew, self._platform, future_ids, self._server_id))
            except SQLAlchemyError as error:
                log.warning("The holds on samples could not be renewed: %s", type(error).__name__)
                continue
            for future_id in set(future_ids) - held:
                self._stop(future_id)

    async def _run(self, caller: Caller, future_id: str) -> None:
        """Answer one request. If the database fails, the task ends, and the request is taken over when it is back."""
        queued_at = time.time()
        owner = caller.key_id if caller.inference_only else caller.tenant_id
        places = TURNS_PER_INFERENCE_KEY if caller.inference_only else TURNS_PER_TENANT
        try:
            async with self._turns.setdefault(owner, asyncio.Semaphore(places)):
                if outcome := await self._outcome(caller, future_id, queued_at):
                    await self._in_thread(caller, partial(queue.end, self._platform, future_id, outcome))
                    self._waiter.wake(caller.tenant_id, future_id)
        except SQLAlchemyError as error:
            log.warning("%s waits for the database: %s", future_id, type(error).__name__)

    async def _outcome(self, caller: Caller, future_id: str, queued_at: float) -> bytes | ApiError | None:
        """Return the result or the error to end the future with, or None if that is no longer this server's to do."""
        try:
            work = await self._in_thread(
                caller, partial(queue.load, self._platform, caller, future_id, self._server_id)
            )
            return await self._sample(caller, future_id, work, queued_at) if work else None
        except ApiError as error:
            if error.code == "model_not_found" and caller.models is None:
                return ApiError(404, "This sampler's weights have been deleted, or have expired. Save them again.")
            return error
        except SQLAlchemyError:
            raise
        except Exception:
            log.exception("%s failed", future_id)
            return ApiError(500, f"The server failed. Its log has the cause, under {future_id}.")

    async def _sample(self, caller: Caller, future_id: str, work: queue.Work, queued_at: float) -> bytes:
        """Make the request's completions one after another, and return its result."""
        check_caller = partial(queue.caller_now, self._platform, caller, work.sampler.session_id, queued_at)
        parts = []
        for index in range(len(completions.choice_counts(work.request))):
            request = completions.completion(work.request, work.sampler.model, work.max_tokens, index)
            billing_key = f"{work.billing_key}-{index}"
            give_up_at = time.monotonic() + MAX_START_SECONDS
            answer = None
            while answer is None:
                caller = await self._in_thread(caller, check_caller)
                try:
                    answer = await self._complete(caller, future_id, request, billing_key, work.billed_as)
                except ApiError as error:
                    may_start = isinstance(error, PoolNotReadyError) and time.monotonic() < give_up_at
                    if not (may_start or (error.status == 429 and error.retry_after)):
                        raise
                    await asyncio.sleep(min(error.retry_after, MAX_PAUSE_SECONDS))
            parts.append(await self._in_thread(caller, partial(write_part, work.request, answer)))
        return b"".join(parts)

    async def _complete(
        self, caller: Caller, future_id: str, request: TokenCompletionRequest, billing_key: str, billed_as: str | None
    ) -> bytes:
        exchange = await self._gateway.open(caller, request, billing_key, billed_as)
        try:
            answer = await exchange.start()
        finally:
            exchange.close(client_left=future_id in self._cancelled)
        assert isinstance(answer, bytes)
        return answer

    async def _in_thread(self, caller: Caller, work: Callable[[], Result]) -> Result:
        return await run_for((caller.tenant_id, "samples"), work)
