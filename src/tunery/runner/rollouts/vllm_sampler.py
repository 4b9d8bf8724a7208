"""Samples from a vLLM that belongs to the job, and is given only the adapter."""

import itertools
import os
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
import torch

from tunery.engine.model import LoadedModel
from tunery.engine.replica.adapter_proof import ignored_kinds
from tunery.engine.replica.commands import keyed_environment, rollout_command
from tunery.engine.replica.processes import kill_tree
from tunery.engine.sampling import Sampling, Token
from tunery.learner.lora_state import Trainee
from tunery.memory.serving import VllmPlan
from tunery.runner.rollouts.sampler import Sample
from tunery.schemas.cards import Card
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.weights import linear_modules, model_folder

START_SECONDS = 1200
REPLY_SECONDS = 1800
REQUESTS_AT_ONCE = 128


class NotStartedError(Exception):
    """The job's vLLM cannot be used. The message is for the tenant."""


@contextmanager
def running(
    program: str,
    model: LoadedModel,
    trainee: Trainee,
    settings: Hyperparameters,
    on_progress: Callable[[], None],
    longest_prompt: int | None = None,
    plan: VllmPlan | None = None,
    card: Card | None = None,
) -> Iterator["VllmSampler"]:
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port, key = reserved.getsockname()[1], secrets.token_urlsafe()
    tokens = longest_prompt and longest_prompt + settings.max_completion_tokens
    command = rollout_command(program, model.entry, settings.lora_rank, port, tokens, plan, card)
    torch.cuda.empty_cache()  # vLLM counts what torch has freed but kept as taken
    http = httpx.Client(
        base_url=f"http://127.0.0.1:{port}",
        headers={"Authorization": f"Bearer {key}"},
        timeout=REPLY_SECONDS,
        limits=httpx.Limits(max_connections=REQUESTS_AT_ONCE, max_keepalive_connections=0),
        trust_env=False,
    )
    with http, ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        process = psutil.Popen(command, env={**os.environ, **keyed_environment(key)})
        try:
            _wait_until_ready(process, http, on_progress)
            _require_adapters(http, model)
            yield VllmSampler(http, threads, model, trainee)
        finally:
            kill_tree(process)


def _wait_until_ready(process: psutil.Popen, http: httpx.Client, on_progress: Callable[[], None]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while True:
        on_progress()
        if process.poll() is not None or time.monotonic() > deadline:
            raise NotStartedError("The job's vLLM did not start, perhaps for want of memory.")
        with suppress(httpx.TransportError):
            if http.get("/health", timeout=5).is_success:
                return
        time.sleep(0.2)


def _require_adapters(http: httpx.Client, model: LoadedModel) -> None:
    """A vLLM that ignored the adapter would go on sampling from the base model, whatever the job learned."""
    try:
        ignored = ignored_kinds(http, linear_modules(model_folder(model.entry)), Path.cwd())
    except httpx.HTTPError:
        raise NotStartedError("The job's vLLM failed on its first adapter.") from None
    if ignored:
        raise NotStartedError(f"The job's vLLM does not apply adapters to {', '.join(sorted(ignored))}.")


class VllmSampler:
    def __init__(self, http: httpx.Client, threads: ThreadPoolExecutor, model: LoadedModel, trainee: Trainee) -> None:
        self._http, self._threads, self._model, self._trainee = http, threads, model, trainee
        self._loaded: Path | None = None

    def sample(
        self, prompts: Sequence[list[int]], sampling: Sampling, on_progress: Callable[[], None]
    ) -> Iterator[Sample]:
        """One answer to each prompt, in order. Equal prompts side by side make one request."""
        try:
            name, runs = self._current_adapter(), [(p, len(list(equal))) for p, equal in itertools.groupby(prompts)]
            # vLLM gives each choice the next seed.
            firsts = itertools.accumulate((count for _, count in runs), initial=sampling.seed or 0)
            for request in [
                self._threads.submit(self._ask, name, *run, sampling, seed)
                for run, seed in zip(runs, firsts, strict=False)
            ]:
                while not wait([request], timeout=1).done:
                    on_progress()
                yield from request.result()
        except httpx.HTTPError:
            on_progress()  # a signal to stop reaches vLLM too, and is not its failure
            raise

    def _current_adapter(self) -> str:
        """vLLM's caches know an adapter by its name and path, so each version has new ones."""
        if (folder := Path.cwd() / "policy" / f"version-{self._trainee.version}") != self._loaded:
            self._trainee.save_adapter(folder)
            self._post("load_lora_adapter", lora_name=folder.name, lora_path=str(folder))
            if self._loaded:
                self._post("unload_lora_adapter", lora_name=self._loaded.name)
                shutil.rmtree(self._loaded)
            self._loaded = folder
        return folder.name

    def _ask(self, adapter: str, prompt: list[int], count: int, sampling: Sampling, seed: int) -> list[Sample]:
        greedy = not sampling.temperature  # which vLLM does once for a request
        reply = self._post(
            "completions",
            model=adapter,
            prompt=prompt,
            n=1 if greedy else count,
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            seed=seed,
            stop_token_ids=sorted(self._model.end_ids),
            logprobs=0,
            return_token_ids=True,
        )
        choices = sorted(reply.json()["choices"], key=lambda choice: choice["index"])
        return [Sample.of(self._model, prompt, self._tokens(choice)) for choice in choices] * (count if greedy else 1)

    def _tokens(self, choice: dict[str, Any]) -> list[Token]:
        *first, (last, logprob) = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
        tokens = [Token(choice["index"], token_id, value, value, [], None) for token_id, value in first]
        return [
            *tokens,
            Token(choice["index"], last, logprob, logprob, [], "stop" if last in self._model.end_ids else "length"),
        ]

    def _post(self, route: str, **body: object) -> httpx.Response:
        if not (response := self._http.post(f"/v1/{route}", json=body)).is_success:
            raise httpx.HTTPError(f"The job's vLLM answered {route} with {response.status_code}: {response.text:.500}")
        return response
