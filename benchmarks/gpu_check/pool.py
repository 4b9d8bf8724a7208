"""A training pool with two adapters and room for one, so that each operation moves one out and the other back in."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from unittest.mock import patch

import torch

from benchmarks.gpu_check.case import RANK
from benchmarks.gpu_check.peaks import release
from tunery.engine.model import load_model
from tunery.learner.lora_state import LoraState
from tunery.memory.shared_training import AdapterBudget
from tunery.schemas import pool_operations as wire
from tunery.schemas.pool_tickets import Ticket
from tunery.training_pool import residency
from tunery.training_pool.embedded_sampler import EmbeddedSampler
from tunery.training_pool.meter import Account, Meter
from tunery.training_pool.operations import Adapter, Pool
from tunery.training_pool.sampling.types import Sampling, rows_of
from tunery.training_pool.turns import Turns

SEEDS = (0, 1)
UPDATE = wire.OptimStep(learning_rate=1e-3)


@dataclass
class Found:
    shared_gradients: list
    lone_gradients: list
    moves: int
    are_whole: bool  # whether a move out and back changed no tensor
    shares: float
    seconds: float
    held: int
    counted: int


def train_two(case):
    """Each adapter samples, takes a step and then adds up two gradients, on a thread of its own as in a replica."""
    release()
    model = replace(load_model(case.entry, case.plan.hardware), end_ids=frozenset())
    size = case.footprints.adapter_on_shared_replica(RANK, with_reference=False)
    meter = Meter()
    budget = AdapterBudget(size, RANK, 1, case.footprints)
    pool = Pool(model, EmbeddedSampler(model), meter, Turns(meter), [], budget, residency.Residency(size))
    adapters = [Adapter(pool, Ticket(f"job-{seed}", f"{seed}"), case.folder / f"job-{seed}") for seed in SEEDS]
    in_step = threading.Barrier(len(SEEDS), timeout=600)

    def train(seed):
        sample = wire.Sample(prompts=[wire.Prompt(token_ids=case.prompts[seed], count=2)], max_tokens=4, seed=seed)
        learn = _learn(case, seed)
        for operation in (_create(seed), sample, learn, UPDATE, learn, learn):
            _sample(adapters[seed], sample) if operation is sample else adapters[seed].run(operation)
            in_step.wait()

    began = time.monotonic()
    with patch.object(residency, "MovedOut", wraps=residency.MovedOut) as moved_out, ThreadPoolExecutor(2) as threads:
        list(threads.map(train, SEEDS))
    seconds = time.monotonic() - began
    first = adapters[0]
    before = _copies(first, first.state.tensors)
    first.move_out()
    is_empty = not any(tensor.numel() for tensor in first.state.tensors())
    after = _copies(first, first.state.tensors)
    shared = [_copies(each, lambda each=each: _gradients(each.state)) for each in adapters]
    return Found(
        shared_gradients=[dict(enumerate(gradients)) for gradients in shared],
        lone_gradients=[dict(enumerate(_train_alone(case, model, seed))) for seed in SEEDS],
        moves=moved_out.call_count,
        are_whole=is_empty and all(map(torch.equal, before, after)),
        shares=sum(meter.read()[0].values()),
        seconds=seconds,
        held=sum(tensor.nbytes for tensor in after),
        counted=size,
    )


def _train_alone(case, model, seed):
    state = LoraState(model, _create(seed))
    learn = _learn(case, seed)
    state.forward_backward(learn)
    state.optim_step(UPDATE)
    state.forward_backward(learn)
    state.forward_backward(learn)
    return [gradient.cpu() for gradient in _gradients(state)]


def _sample(adapter, request):
    ended = Future()
    account = Account(adapter.ticket.adapter_id, request.step)
    sampling = Sampling(request, rows_of(request), account, threading.Event(), lambda *_: None, ended.set_result)
    adapter.start_sampling(sampling)
    if error := ended.result():
        raise error


def _create(seed):
    return wire.Create(rank=RANK, alpha=2 * RANK, seed=seed)


def _learn(case, seed):
    ids = case.prompts[seed]
    positions = list(range(len(ids) - 1))
    datum = wire.Datum(token_ids=ids, positions=positions, targets=ids[1:], values={"weights": [1] * len(positions)})
    return wire.ForwardBackward(data=[datum], loss=wire.TokenLoss(name="cross_entropy"))


def _gradients(state):
    return [weight.grad for weight in state.weights.tensors]


def _copies(adapter, tensors):
    with adapter.in_memory():
        return [tensor.detach().to("cpu", copy=True) for tensor in tensors()]
