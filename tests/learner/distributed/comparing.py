"""The same operations on an adapter of a model on several ranks, and on one of the same model in one process."""

import random

import pytest
import torch

from tests.support.learning import disturb, flat
from tunery.engine.model import load_model
from tunery.learner.lora_state import LoraState
from tunery.schemas import pool_operations as wire

CROSS_ENTROPY = wire.TokenLoss(name="cross_entropy")
UNEVEN = [7, 1, 3, 2, 5]  # the sizes of groups that fill several short passes


def short_passes(entry, **changes):
    return entry.hardware.model_copy(update={"training_tokens": 96, **changes})


def rollouts(sizes, seed=0):
    """Return groups of answers of uneven lengths, as many in each as `sizes` says. Each group has its own prompt."""
    draw = random.Random(seed)
    data = []
    for size in sizes:
        prompt = draw.choices(range(256), k=draw.randint(18, 30))
        for _ in range(size):
            answer = draw.choices(range(256), k=draw.randint(2, 14))
            values = {
                name: [-draw.uniform(5, 7) for _ in answer]
                for name in ("sampler_logprobs", "old_logprobs", "reference_logprobs")
            }
            data.append(datum(prompt, answer, values=values, advantage=draw.gauss(0, 1)))
    return data


def datum(prompt, answer, **fields):
    positions = list(range(len(prompt) - 1, len(prompt) + len(answer) - 1))
    return wire.Datum(token_ids=prompt + answer[:-1], positions=positions, targets=answer, **fields)


def grpo(data, recipe="grpo"):
    loss = wire.RecipeLoss(
        recipe=recipe,
        kl_coef=0.1,
        max_completion_tokens=16,
        corrects_mismatch=True,
        step_rollouts=len(data),
        step_tokens=sum(len(each.targets) for each in data),
    )
    return wire.ForwardBackward(data=data, loss=loss, temperature=0.8)


def supervised(data, **fields):
    weighted = [each.model_copy(update={"values": {"weights": [1.0] * len(each.targets)}}) for each in data]
    return wire.ForwardBackward(data=weighted, loss=CROSS_ENTROPY, **fields)


def adapter(model, start=None, **options):
    create = wire.Create(**{"rank": 4, "alpha": 8, "seed": 0, **options})
    state = LoraState(model, create, start)
    if not start:
        disturb(state.weights.tensors)
    return state


def on_one_rank(model):
    return load_model(model.entry, model.planned)


def gradient(state):
    return flat(tensor.grad for tensor in state.weights.tensors if tensor.grad is not None)


def assert_close(found, expected, tolerance=1e-4):
    assert expected.norm() > 0
    assert (found - expected).norm() <= tolerance * expected.norm()


def assert_same_result(state, expected_state, request):
    """Carry out an operation on both adapters, and compare its results and their gradients."""
    found = getattr(state, request.operation)(request)
    expected = getattr(expected_state, request.operation)(request)
    assert list(map(len, found.logprobs)) == list(map(len, expected.logprobs))
    assert_close(*(torch.tensor([value for row in each.logprobs for value in row]) for each in (found, expected)), 1e-5)
    assert found.top_count == expected.top_count
    assert found.loss == pytest.approx(expected.loss, rel=1e-4, abs=1e-6)
    assert found.metrics == pytest.approx(expected.metrics, rel=1e-4, abs=1e-6)
    has_gradient = [[tensor.grad is not None for tensor in each.weights.tensors] for each in (state, expected_state)]
    assert has_gradient[0] == has_gradient[1]
    if any(has_gradient[0]):
        assert_close(gradient(state), gradient(expected_state))
    return found
