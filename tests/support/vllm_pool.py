"""A training pool's replica in this process with real vLLM servers, and what its tests ask of it."""

import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.replica import Replica
from tunery.engine.model import load_model
from tunery.schemas import pool_operations as wire
from tunery.schemas.attempts import SoleJob, TrainingPoolSpec
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.training_pool.vllm.leader import launch_samplers, open_vllm_sampler

VLLM = Path(__file__).parents[2] / "infra/vllm-on-cpu"


def sole_spec(entry, max_staleness=0, vllm_command=VLLM):
    settings = Hyperparameters(lora_rank=4, max_staleness=max_staleness)
    job = SoleJob(
        method="reinforcement", hyperparameters=settings, longest_prompt=None, open_ended=True, warm_start=False
    )
    return TrainingPoolSpec(base_model=entry, key="a key", vllm_command=str(vllm_command), sole_job=job)


@contextmanager
def vllm_replica(spec, layout, folder, store=None, stopping=None, on_lost=None):
    """Yield a `Replica` whose sampler is opened as a leader opens it."""
    stopping = stopping or threading.Event()
    with ExitStack() as stack:
        launched = stack.enter_context(launch_samplers(spec, layout, None, None, store))

        def open_sampler(model, meter):
            return stack.enter_context(
                open_vllm_sampler(
                    spec, layout, None, None, model, meter, store, stopping, lambda: None, launched, on_lost
                )
            )

        replica = Replica(load_model(spec.base_model), folder, open_sampler)
        stack.callback(replica.close)
        yield replica


def vllm_processes(entry):
    """Return the API server of each vLLM that this process or a child of it runs for the model."""
    return [each for each in psutil.Process().children(recursive=True) if _serves(each, entry)]


def _serves(process, entry):
    try:
        return {"serve", entry.source} <= set(process.cmdline()) and process.parent().cmdline() != process.cmdline()
    except psutil.Error:
        return False


def kill_with_workers(server):
    for process in [server, *server.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def sample(client, request):
    return [client.result(row) for row in client.sample(request)]


def learners_logprobs(client, request, answers):
    """Return the logprobs that the adapter's present weights give the answers to a request."""
    prompts = [prompt.token_ids for prompt in request.prompts for _ in range(prompt.count)]
    data = [
        wire.Datum(
            token_ids=[*prompt, *answer.token_ids[:-1]],
            positions=list(range(len(prompt) - 1, len(prompt) - 1 + len(answer.token_ids))),
            targets=answer.token_ids,
        )
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    return client.forward(wire.Forward(data=data)).logprobs


def follows(client, request, answers):
    """Return, for each answer, whether vLLM's logprobs are those of the adapter's present weights."""
    pairs = zip(answers, learners_logprobs(client, request, answers), strict=True)
    return [answer.logprobs == pytest.approx(logprobs, abs=0.02) for answer, logprobs in pairs]
