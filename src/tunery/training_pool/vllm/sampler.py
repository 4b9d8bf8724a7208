"""Samples from a training pool's vLLM servers. After each step, they are sent only the new adapter.

Each answer is a request of its own, which waits here for its tenant's turn (see `engine/replica/vllm_turns.py`), and
only then is given a server. All the servers together count as one activity in the meter, and its time is divided by the
sequences that each account has been let send.
"""

import asyncio
import shutil
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from pydantic_core import from_json

from tunery.engine.model import LoadedModel
from tunery.engine.replica.vllm_models import adapt_copies, copied_layers
from tunery.engine.replica.vllm_turns import Turn, VllmLimits, VllmTurns
from tunery.schemas import pool_operations as wire
from tunery.training_pool.meter import Account, Meter
from tunery.training_pool.operations import Adapter
from tunery.training_pool.sampling.types import Sampling
from tunery.training_pool.turns import AbandonedError
from tunery.training_pool.vllm.routing import Router, prefix_hashes
from tunery.training_pool.vllm.servers import Client, Server
from tunery.training_pool.vllm.versions import CHECK_SECONDS, Version, Versions
from tunery.weights import model_folder

Result = TypeVar("Result")

STOPPING_SECONDS = 60  # how long a replica that is told to stop outlives its vLLM, for its jobs to save their work
WATCH_SECONDS = 2  # between two checks of a server's health


@dataclass(frozen=True)
class _Request:
    """One request to vLLM, and the rows that its answer is for."""

    rows: list[int]
    body: dict[str, Any]
    prefixes: list[int]


class VllmSampler:
    """A `Sampler` that uses running vLLM servers, each of which takes `limits`.

    The adapters' versions are written to `folder`, at most `max_versions` of each at once. `stopping` is set once the
    replica has been told to stop.
    """

    is_exact = False
    batch_tokens = sys.maxsize  # what vLLM has no room for waits its turn

    def __init__(
        self,
        servers: list[Server],
        limits: VllmLimits,
        max_versions: int,
        model: LoadedModel,
        meter: Meter,
        folder: Path,
        stopping: threading.Event,
    ) -> None:
        self.servers = servers
        self.limits = limits
        self._end_ids = model.end_ids
        self._meter = meter
        self._folder = folder
        self._stopping = stopping
        self._copied_layers = copied_layers(model_folder(model.entry))
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        # Only the loop's thread uses what follows. Any request may go to any server, so their slots do not add up.
        self._turns = VllmTurns(
            replace(
                limits,
                sequences=len(servers) * limits.sequences,
                reserved_sequences=len(servers) * limits.reserved_sequences,
            )
        )
        self._loads = [0] * len(servers)  # the sequences that each server has been given
        self._sequences = Counter[Account]()  # those that vLLM has
        self._client = self._call(_open_client())
        self._versions = Versions(self._client, max_versions)
        self._tasks: set[asyncio.Task[None]] = set()  # the loop itself keeps no task alive
        self._is_closed = False

    def watch(self, on_lost: Callable[[Exception], None]) -> None:
        """Call `on_lost` if a server is lost, even with nothing to sample, unless the replica has been told to stop."""
        for server in self.servers:
            self._spawn(self._watch(server, on_lost))

    def close(self) -> None:
        """Close the connections. The loop runs on, so that a sampling in progress fails and does not hang."""
        self._is_closed = True
        self._call(self._client.close())

    def start(self, adapter: Adapter, sampling: Sampling) -> None:
        requests = self._requests_of(sampling)
        adapter_id = adapter.ticket.adapter_id
        version = self._call(self._versions.hold_latest(adapter_id, adapter.state.changes, sampling.abandoned))
        if not version:
            version = self._write_version(adapter, sampling.abandoned)
            self._call(self._versions.add(adapter_id, version))
        self._spawn(self._sample(adapter.ticket.tenant_id, version, sampling, requests))

    def forget(self, adapter: Adapter) -> None:
        self._call(self._versions.forget(adapter.ticket.adapter_id))

    def _call(self, work: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def create_task() -> None:
            task = self._loop.create_task(work)
            self._tasks.add(task)
            task.add_done_callback(self._tasks.remove)

        self._loop.call_soon_threadsafe(create_task)

    def _requests_of(self, sampling: Sampling) -> list[_Request]:
        """Return a request for each row. At temperature 0 all of a prompt's answers are the same, so it gets one."""
        asked = sampling.request
        requests: list[_Request] = []
        for _, group in groupby(range(len(sampling.rows)), lambda index: id(sampling.rows[index].prompt)):
            indexes = list(group)
            prompt = sampling.rows[indexes[0]].prompt
            prefixes = prefix_hashes(prompt.token_ids) if len(self.servers) > 1 else []
            schema = None if prompt.schema_index is None else {"json": asked.schemas[prompt.schema_index]}
            for rows in [[index] for index in indexes] if asked.temperature else [indexes]:
                row = sampling.rows[rows[0]]
                seed = row.seed
                if seed is None and asked.seed is not None:
                    seed = (asked.seed + len(requests)) % 2**63
                body = {
                    "prompt": prompt.token_ids,
                    "max_tokens": row.max_tokens,
                    "temperature": asked.temperature,
                    "seed": seed,
                    "stop_token_ids": sorted(self._end_ids),
                    "logprobs": 0,
                    "return_token_ids": True,
                    "structured_outputs": schema,
                }
                requests.append(_Request(rows, body, prefixes))
        return requests

    def _write_version(self, adapter: Adapter, abandoned: threading.Event) -> Version:
        with adapter.still_weights(abandoned) as state:
            if not all(tensor.isfinite().all() for tensor in state.weights.tensors):
                raise FloatingPointError("the model's output is not a number")
            folder = self._folder / f"{adapter.ticket.adapter_id}-{state.changes}"
            try:
                state.save(folder, with_optimizer=False)
                adapt_copies(self._copied_layers, folder)
            except Exception:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            return Version(folder, state.version, state.changes, Router(len(self.servers)))

    async def _sample(self, tenant: str, version: Version, sampling: Sampling, requests: list[_Request]) -> None:
        failure = None
        try:
            await self._answer_all(tenant, version, sampling, requests)
        except Exception as error:
            failure = error
        self._versions.release(version)
        # The signal that stops the replica may have reached vLLM too. The runner then drops its step, and saves.
        if isinstance(failure, ConnectionError) and self._stopping.is_set():
            deadline = time.monotonic() + STOPPING_SECONDS
            while not sampling.abandoned.is_set() and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(CHECK_SECONDS)
            failure = AbandonedError() if sampling.abandoned.is_set() else failure
        sampling.end(failure)

    async def _answer_all(self, tenant: str, version: Version, sampling: Sampling, requests: list[_Request]) -> None:
        """Answer every row. If one fails or the sampling is abandoned, the others are aborted first."""
        job, step = sampling.account.adapter_id, sampling.request.step
        turns = [Turn(tenant, version.folder.name, 1, long_prefill=False, job=job, step=step) for _ in requests]
        self._turns.add(turns)
        tasks = [
            asyncio.create_task(self._answer(version, sampling, request, turn))
            for request, turn in zip(requests, turns, strict=True)
        ]
        answers = asyncio.gather(*tasks)
        try:
            while not (await asyncio.wait([answers], timeout=CHECK_SECONDS))[0]:
                if sampling.abandoned.is_set():
                    raise AbandonedError
            answers.result()
        finally:
            for task in tasks:
                task.cancel()  # this closes its connection, which makes vLLM abort the request
            await asyncio.gather(answers, *tasks, return_exceptions=True)
            self._turns.end(turns)

    async def _answer(self, version: Version, sampling: Sampling, request: _Request, turn: Turn) -> None:
        await turn.begun.wait()
        body = request.body | {"model": version.folder.name}
        if self.limits.reserved_sequences:  # only a shared vLLM takes priorities
            body["priority"] = turn.priority
        with self._choosing_server(version, request) as server:
            await self._versions.load_on(server, version)
            with self._metering(sampling.account):
                try:
                    reply = await self._client.post(server, "completions", body)
                except asyncio.CancelledError:
                    version.has_aborted_requests = True
                    raise
        self._turns.end([turn])
        (choice,) = from_json(reply)["choices"]
        answer = wire.Answer(
            token_ids=choice["token_ids"],
            logprobs=choice["logprobs"]["token_logprobs"],
            finish_reason="stop" if choice["token_ids"][-1] in self._end_ids else "length",
            version=version.number,
        )
        for row in request.rows:
            sampling.answer(row, answer)

    @contextmanager
    def _choosing_server(self, version: Version, request: _Request) -> Iterator[Server]:
        number = version.router.choose(request.prefixes, self._loads, self.limits.sequences)
        self._loads[number] += 1
        try:
            yield self.servers[number]
        finally:
            self._loads[number] -= 1

    @contextmanager
    def _metering(self, account: Account) -> Iterator[None]:
        self._count(account, 1)
        try:
            yield
        finally:
            self._count(account, -1)

    def _count(self, account: Account, more: int) -> None:
        self._sequences += Counter({account: more})  # this drops an account that has none left
        if self._sequences:
            self._meter.start(self, dict(self._sequences))
        else:
            self._meter.stop(self)

    async def _watch(self, server: Server, on_lost: Callable[[Exception], None]) -> None:
        try:
            while True:
                await self._client.require_health(server)
                await asyncio.sleep(WATCH_SECONDS)
        except ConnectionError as error:
            if not (self._is_closed or self._stopping.is_set()):
                await asyncio.to_thread(on_lost, error)


async def _open_client() -> Client:
    return Client()
