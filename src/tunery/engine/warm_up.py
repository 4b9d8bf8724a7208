"""What an engine must answer before its replica is ready. The first answer is slow, and no customer should get it."""

from typing import Any

import aiohttp

from tunery.schemas.attempts import EngineSpec, Probe

# How far a log-probability may be from the adapter's. In 16 bits the arithmetic alone moves one by tenths.
TOLERANCE = {"float32": 0.02, "float16": 0.25, "bfloat16": 1.0}


class WrongAnswerError(Exception):
    pass


async def warm_up(engine: aiohttp.ClientSession, spec: EngineSpec) -> None:
    """For merged weights this also checks the engine's own log-probabilities against the adapter's."""
    await _complete(engine, spec, prompt="Hello", max_tokens=2)
    for probe in spec.merge.probes if spec.merge else []:
        if (gap := await _gap(engine, spec, probe)) > TOLERANCE[spec.base_model.hardware.dtype]:
            raise WrongAnswerError(f"A log-probability of the merged model is {gap:.3g} away from the adapter's.")


async def _gap(engine: aiohttp.ClientSession, spec: EngineSpec, probe: Probe) -> float:
    """Only the highest is compared, by value: engines spell tokens differently, and near ties change places."""
    choice = await _complete(engine, spec, prompt=probe.token_ids, max_tokens=1, logprobs=1)
    return float(abs(choice["logprobs"]["token_logprobs"][0] - probe.logprob))


async def _complete(engine: aiohttp.ClientSession, spec: EngineSpec, **options: object) -> Any:
    body = {"model": spec.base_model.id, "temperature": 0, **options}
    async with engine.post("/v1/completions", json=body) as response:
        if not response.ok:
            raise WrongAnswerError(f"The engine failed on its first request: {await response.text():.300}")
        return (await response.json())["choices"][0]
