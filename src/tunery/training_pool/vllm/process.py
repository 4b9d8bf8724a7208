"""Starts a vLLM process beside a training pool's learner, and proves that it applies adapters."""

import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import torch

from tunery.engine.replica.adapter_proof import ignored_kinds
from tunery.engine.replica.commands import rollout_command, vllm_environment
from tunery.engine.replica.processes import kill_tree
from tunery.engine.replica.vllm_turns import VllmLimits
from tunery.memory.serving import ADAPTERS_IN_A_BATCH, VllmPlan
from tunery.schemas.attempts import TrainingPoolSpec
from tunery.schemas.cards import Card
from tunery.schemas.models import MAX_SAMPLED_ROWS, CatalogEntry
from tunery.weights import model_folder, trained_modules

START_SECONDS = 1200
# A shared vLLM's sizes on a CPU, where it has no plan.
CPU_SEQUENCES = 36
CPU_STEP_TOKENS = 512


class NotStartedError(Exception):
    """The training pool's vLLM cannot be used. The message is for the tenant."""


@dataclass(frozen=True)
class RunningVllm:
    """Where a vLLM listens, and how much may be sent to it at once."""

    url: str
    headers: dict[str, str]
    limits: VllmLimits
    process: psutil.Popen


@contextmanager
def running_vllm(
    spec: TrainingPoolSpec,
    context_length: int,
    on_progress: Callable[[], None],
    plan: VllmPlan | None = None,
    card: Card | None = None,
) -> Iterator[RunningVllm]:
    """Start vLLM, yield it, and then stop it. Raise `NotStartedError` if it cannot be used."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    key = secrets.token_urlsafe()
    job = spec.sole_job
    if job and job.longest_prompt and not job.open_ended:
        context_length = job.longest_prompt + job.hyperparameters.max_completion_tokens
    rank = job.hyperparameters.lora_rank if job else spec.max_rank
    limits = _limits(spec, plan)
    shared = None if job else limits
    command = rollout_command(spec.vllm_command or "", spec.base_model, rank, port, context_length, plan, card, shared)
    torch.cuda.empty_cache()  # or vLLM would count the memory that torch only caches as in use
    try:
        process = psutil.Popen(command, env={**os.environ, **vllm_environment(key)})
    except FileNotFoundError:
        raise NotStartedError("The training pool's vLLM did not start, because it is not installed.") from None
    try:
        vllm = RunningVllm(f"http://127.0.0.1:{port}", {"Authorization": f"Bearer {key}"}, limits, process)
        with httpx.Client(base_url=vllm.url, headers=vllm.headers, timeout=START_SECONDS, trust_env=False) as http:
            _wait_until_ready(process, http, on_progress)
            _require_adapters(http, spec.base_model)
        yield vllm
    finally:
        kill_tree(process)


def shared_limits(plan: VllmPlan | None, max_adapters: int) -> VllmLimits:
    """Return the sizes of a shared replica's vLLM. On a CPU it has no plan."""
    step_tokens = plan.batched_tokens if plan else CPU_STEP_TOKENS
    return VllmLimits(
        sequences=plan.sequences if plan else CPU_SEQUENCES,
        reserved_sequences=plan.reserved_sequences if plan else CPU_SEQUENCES // 9,
        step_tokens=step_tokens,
        chunk_tokens=step_tokens // 4,
        long_prompt_tokens=0,  # answers are not streamed, so the end of a prefill is not seen, and none is counted
        long_prefills=0,
        adapter_slots=plan.adapter_slots if plan else min(ADAPTERS_IN_A_BATCH, max_adapters),
    )


def _limits(spec: TrainingPoolSpec, plan: VllmPlan | None) -> VllmLimits:
    if spec.sole_job:  # it has no neighbours, so all that it asks for is sent at once
        return VllmLimits(MAX_SAMPLED_ROWS, 0, 0, 0, 0, 0, adapter_slots=1)
    return shared_limits(plan, spec.max_adapters)


def _wait_until_ready(process: psutil.Popen, http: httpx.Client, on_progress: Callable[[], None]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while True:
        on_progress()
        if process.poll() is not None or time.monotonic() > deadline:
            raise NotStartedError("The training pool's vLLM did not start, perhaps because it ran out of memory.")
        with suppress(httpx.TransportError):
            if http.get("/health", timeout=5).is_success:
                return
        time.sleep(0.2)


def _require_adapters(http: httpx.Client, entry: CatalogEntry) -> None:
    """Raise unless vLLM applies adapters. Otherwise it would sample from the base model, whatever the job learned."""
    try:
        ignored = ignored_kinds(http, trained_modules(model_folder(entry)), Path.cwd())
    except httpx.HTTPError:
        raise NotStartedError("The training pool's vLLM failed on its first adapter.") from None
    if ignored:
        raise NotStartedError(f"The training pool's vLLM does not apply adapters to {', '.join(sorted(ignored))}.")
