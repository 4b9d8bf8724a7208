"""Checks a new engine before its replica is marked ready.

The checks also warm the engine up. Its first answer is slow, and no customer should have to wait for that one.
"""

import asyncio
from pathlib import Path
from typing import Any

import aiohttp
import httpx

from tunery.engine.replica.adapter_proof import ignored_kinds
from tunery.schemas.attempts import EngineSpec, Probe
from tunery.weights import layer_matrices, model_folder

# How far a merged model's logprob may be from the adapter's. In 16 bits, rounding alone moves a logprob by tenths.
TOLERANCE = {"float32": 0.02, "float16": 0.25, "bfloat16": 1.0}
PROOF_SECONDS = 300  # the first adapter compiles kernels


class WrongAnswerError(Exception):
    """The engine refused a check's request, or answered it wrongly. `status` is that of its reply."""

    def __init__(self, message: str, status: int = 200) -> None:
        super().__init__(message)
        self.status = status


async def warm_up(engine: aiohttp.ClientSession, spec: EngineSpec) -> None:
    """Send the engine its first request. For merged weights, also check that they answer as the adapter did.

    The merge recorded some prompts, called probes, with the logprob that the unmerged adapter gave each one's next
    token.
    """
    await _complete(engine, spec, prompt="Hello", max_tokens=2)
    for probe in spec.merge.probes if spec.merge else []:
        gap = await _logprob_gap(engine, spec, probe)
        if gap > TOLERANCE[spec.base_model.hardware.dtype]:
            raise WrongAnswerError(f"A log-probability of the merged model is {gap:.3g} away from the adapter's.")


async def check_engine(engine: aiohttp.ClientSession, url: str, spec: EngineSpec) -> set[str]:
    """Run every check on a new engine. Return the kinds of layer on which it would ignore an adapter."""
    await warm_up(engine, spec)
    await _check_chat(engine, spec)
    if spec.engine == "embedded" or not spec.max_adapters:  # the embedded engine refuses what it cannot apply
        return set()
    return await asyncio.to_thread(_prove_adapters, url, spec)


def _prove_adapters(url: str, spec: EngineSpec) -> set[str]:
    headers = {"Authorization": f"Bearer {spec.api_key}"}
    with httpx.Client(base_url=url, headers=headers, timeout=PROOF_SECONDS, trust_env=False) as engine:
        return ignored_kinds(engine, layer_matrices(model_folder(spec.base_model)), Path.cwd())


async def _check_chat(engine: aiohttp.ClientSession, spec: EngineSpec) -> None:
    """Send a chat request as the gateway does, since an engine can complete text and still refuse every chat."""
    body = {
        "model": spec.base_model.id,
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 1,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    async with engine.post("/v1/chat/completions", json=body) as response:
        if response.ok:
            return
        refusal = await response.text()
        if "context length" not in refusal:  # the chat template alone can overflow a very short context
            raise WrongAnswerError(f"The engine failed on its first chat: {refusal:.300}", response.status)


async def _logprob_gap(engine: aiohttp.ClientSession, spec: EngineSpec, probe: Probe) -> float:
    """Return how far the engine's highest logprob for the probe is from the adapter's.

    The tokens themselves are not compared, because engines spell tokens differently and near ties change places.
    """
    choice = await _complete(engine, spec, prompt=probe.token_ids, max_tokens=1, logprobs=1)
    return float(abs(choice["logprobs"]["token_logprobs"][0] - probe.logprob))


async def _complete(engine: aiohttp.ClientSession, spec: EngineSpec, **options: object) -> Any:
    body = {"model": spec.base_model.id, "temperature": 0, **options}
    async with engine.post("/v1/completions", json=body) as response:
        if not response.ok:
            refusal = await response.text()
            raise WrongAnswerError(f"The engine failed on its first request: {refusal:.300}", response.status)
        return (await response.json())["choices"][0]
