"""How answers and turns are divided into requests to the pool."""

import sys
from concurrent.futures import Future
from types import SimpleNamespace

from tunery.engine.tokens import SamplingParams
from tunery.runner.rollouts.sampler import PoolSampler, TurnPrompt
from tunery.schemas import pool_operations as wire


def test_long_prompts_are_sent_in_requests_that_the_pool_takes_however_much_its_sampler_holds(monkeypatch):
    monkeypatch.setattr(wire, "MAX_OPERATION_BYTES", 30_000)
    requests = []

    def sample(request):
        requests.append(request)
        return [Future() for _ in request.prompts]

    sampler = PoolSampler(SimpleNamespace(sample=sample), None, sys.maxsize)
    prompts = [[100_000 + row] * 1000 for row in range(10)]
    assert len(sampler.start(prompts, SamplingParams(1), step=3)) == 10
    assert len(sampler.start_turns([TurnPrompt(prompt, 1, 0) for prompt in prompts], 1.0, 3)) == 10
    assert max(len(request.model_dump_json()) for request in requests) <= wire.MAX_OPERATION_BYTES
    assert {request.step for request in requests} == {3}
