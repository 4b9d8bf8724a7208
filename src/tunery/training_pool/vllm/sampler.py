"""Samples from a vLLM process beside the training pool's learner. After each step, it is sent only the new adapter.

Each answer is a request of its own, which waits here for its tenant's turn (see `engine/replica/vllm_turns.py`). vLLM
counts as one activity in the meter, and its time is divided by the sequences that each adapter has been let send.
"""

import asyncio
import shutil
import sys
import threading
from collections import Counter
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
from pydantic_core import from_json, to_json

from tunery.engine.faults import printable
from tunery.engine.model import LoadedModel
from tunery.engine.replica.vllm_models import adapt_copies, copied_layers
from tunery.engine.replica.vllm_turns import Turn, VllmTurns
from tunery.schemas import pool_operations as wire
from tunery.schemas.base import InvalidInputError
from tunery.training_pool.meter import Account, Meter
from tunery.training_pool.operations import Adapter
from tunery.training_pool.sampling.types import Row, Sampling
from tunery.training_pool.turns import AbandonedError
from tunery.training_pool.vllm.process import RunningVllm
from tunery.weights import model_folder

Result = TypeVar("Result")

REPLY_SECONDS = 1800  # with a second more for each token of an answer. After that, vLLM is taken to be hung
# vLLM aborts a request some time after its connection closes. Until then it may read the request's adapter from its
# files again, and it dies if they are gone.
ABORT_SECONDS = 60
STOPPING_SECONDS = 60  # how long a replica that is told to stop outlives its vLLM, for its jobs to save their work
# vLLM samples from NaN without complaint, and then fails with these words to write the logprobs as JSON.
_NAN_REFUSAL = "Out of range float values are not JSON compliant"


class RequestFailedError(Exception):
    """vLLM failed on one request, and still works."""


class VllmSampler:
    """A `Sampler` that uses a running vLLM, and keeps vLLM's copy of each adapter up to date with the learner's.

    Those copies are written to `folder`. `stopping` is set once the replica has been told to stop.
    """

    is_exact = False
    batch_tokens = sys.maxsize  # what vLLM has no room for waits its turn

    def __init__(
        self, vllm: RunningVllm, model: LoadedModel, meter: Meter, folder: Path, stopping: threading.Event
    ) -> None:
        self._vllm = vllm
        self._model = model
        self._meter = meter
        self._folder = folder
        self._stopping = stopping
        self._copied_layers = copied_layers(model_folder(model.entry))
        self._loaded_folders: dict[Adapter, Path] = {}
        self._interrupted: set[Path] = set()  # the loaded folders that have had a request aborted
        # Only the loop's thread uses the turns, the counts and the session.
        self._turns = VllmTurns(vllm.limits)
        self._sequences = Counter[Account]()  # those that vLLM has
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._session = self._call(self._open_session())

    def close(self) -> None:
        """Close the connections. The loop runs on, so that an operation in progress fails and does not hang."""
        self._call(self._session.close())

    def start(self, adapter: Adapter, sampling: Sampling) -> None:
        try:
            answers = self._sample(adapter, sampling)
        except ConnectionError:
            # The signal that stops the replica may have reached vLLM too. The runner then drops its step, and saves.
            if self._stopping.is_set() and sampling.abandoned.wait(STOPPING_SECONDS):
                raise AbandonedError from None
            raise
        for row, answer in enumerate(answers):
            sampling.answer(row, answer)
        sampling.end(None)

    def forget(self, adapter: Adapter) -> None:
        if not (folder := self._loaded_folders.pop(adapter, None)):
            return
        with suppress(ConnectionError):  # the next sample will find that vLLM has died
            self._call(self._post("unload_lora_adapter", {"lora_name": folder.name}))
        if folder in self._interrupted:
            self._interrupted.remove(folder)
            self._loop.call_soon_threadsafe(lambda: self._loop.call_later(ABORT_SECONDS, lambda: shutil.rmtree(folder)))
        else:
            shutil.rmtree(folder)

    def _sample(self, adapter: Adapter, sampling: Sampling) -> list[wire.Answer]:
        with adapter.still_weights(sampling.abandoned) as state:
            version = state.version
            folder = self._publish(adapter)
        try:
            answers = self._call(self._answer_all(adapter, folder.name, sampling))
            return [answer.model_copy(update={"version": version}) for answer in answers]
        except Exception:
            self._interrupted.add(folder)
            raise

    def _publish(self, adapter: Adapter) -> Path:
        """Make sure that vLLM has the adapter's latest weights, and return their folder, whose name is theirs there.

        vLLM's caches know an adapter by its name and path, so each version gets a new name and a new path. No request
        uses the version before, since an adapter has one operation at a time.
        """
        folder = self._folder / f"{adapter.ticket.adapter_id}-{adapter.state.changes}"
        if folder == self._loaded_folders.get(adapter):
            return folder
        try:
            if not all(tensor.isfinite().all() for tensor in adapter.state.weights.tensors):
                raise FloatingPointError("the model's output is not a number")
            adapter.state.save(folder, with_optimizer=False)
            adapt_copies(self._copied_layers, folder)
            self._call(self._post("load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)}))
        except Exception:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self.forget(adapter)
        self._loaded_folders[adapter] = folder
        return folder

    def _call(self, work: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _open_session(self) -> aiohttp.ClientSession:
        # A connection is never used again, so any error of the network means that vLLM has failed.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        headers = self._vllm.headers | {"Content-Type": "application/json"}
        return aiohttp.ClientSession(self._vllm.url, connector=connector, headers=headers)

    async def _answer_all(self, adapter: Adapter, name: str, sampling: Sampling) -> list[wire.Answer]:
        """Return all the answers. If one fails or the operation is abandoned, the others are aborted first."""
        request = sampling.request
        greedy = not request.temperature  # then all of a prompt's answers are the same, and one is sampled
        rows = list({id(row.prompt): row for row in sampling.rows}.values()) if greedy else sampling.rows
        turns = [Turn(adapter.ticket.tenant_id, name, 1, long_prefill=False) for _ in rows]
        self._turns.add(turns)
        tasks = [
            asyncio.create_task(self._answer(sampling.account, turn, self._body(name, request, row, number)))
            for number, (turn, row) in enumerate(zip(turns, rows, strict=True))
        ]
        answers = asyncio.gather(*tasks)
        try:
            while not (await asyncio.wait([answers], timeout=0.2))[0]:
                if sampling.abandoned.is_set():
                    raise AbandonedError
            pairs = zip(rows, answers.result(), strict=True)
            return [answer for row, answer in pairs for _ in range(row.prompt.count if greedy else 1)]
        finally:
            for task in tasks:
                task.cancel()  # this closes its connection, which makes vLLM abort the request
            await asyncio.gather(answers, *tasks, return_exceptions=True)
            self._turns.end(turns)

    def _body(self, name: str, request: wire.Sample, row: Row, number: int) -> dict[str, Any]:
        index = row.prompt.schema_index
        seed = None if request.seed is None else (request.seed + number) % 2**63
        return {
            "model": name,
            "prompt": row.prompt.token_ids,
            "max_tokens": row.max_tokens,
            "temperature": request.temperature,
            "seed": seed if row.seed is None else row.seed,
            "stop_token_ids": sorted(self._model.end_ids),
            "logprobs": 0,
            "return_token_ids": True,
            "structured_outputs": None if index is None else {"json": request.schemas[index]},
        }

    async def _answer(self, account: Account, turn: Turn, body: dict[str, Any]) -> wire.Answer:
        await turn.begun.wait()
        if self._vllm.limits.reserved_sequences:  # only a shared vLLM takes priorities
            body["priority"] = turn.priority
        with self._metering(account):
            reply = await self._post("completions", body)
        self._turns.end([turn])
        (choice,) = from_json(reply)["choices"]
        return wire.Answer(
            token_ids=choice["token_ids"],
            logprobs=choice["logprobs"]["token_logprobs"],
            finish_reason="stop" if choice["token_ids"][-1] in self._model.end_ids else "length",
        )

    @contextmanager
    def _metering(self, account: Account) -> Iterator[None]:
        self._count(account, 1)
        try:
            yield
        finally:
            self._count(account, -1)

    def _count(self, account: Account, more: int) -> None:
        self._sequences += Counter({account: more})  # this drops an adapter that has none left
        if self._sequences:
            self._meter.start(self, dict(self._sequences))
        else:
            self._meter.stop(self)

    async def _post(self, route: str, body: dict[str, Any]) -> bytes:
        """Return vLLM's reply. `ConnectionError` means that vLLM has died, and any other error that it has not."""
        timeout = aiohttp.ClientTimeout(total=REPLY_SECONDS + body.get("max_tokens", 0))
        try:
            async with self._session.post(f"/v1/{route}", data=to_json(body), timeout=timeout) as response:
                reply = await response.read()
            if response.ok:
                return reply
            async with self._session.get("/health", timeout=timeout) as health:
                health.raise_for_status()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ConnectionError("The training pool's vLLM has stopped answering.") from error
        text = printable(reply.decode(errors="replace"))
        if _NAN_REFUSAL in text:
            raise FloatingPointError("the model's output is not a number")
        if response.status == 400 and route == "completions":
            raise InvalidInputError(f"The training pool's vLLM refused to sample: {text:.500}")
        raise RequestFailedError(f"vLLM answered {route} with {response.status}: {text:.500}")
