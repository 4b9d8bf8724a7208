"""A follower's reply means on the leader what it meant on the follower."""

import math

import pytest
import torch

from tunery.engine.faults import summary
from tunery.learner.distributed.commands import Error, Reply
from tunery.learner.scoring import PassResult
from tunery.schemas.base import InvalidInputError
from tunery.training_pool.failures import failure_of


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (InvalidInputError("It lacks `weights`.", "data"), "invalid_input"),
        (FloatingPointError("the loss is not finite"), "not_finite"),
        (torch.OutOfMemoryError("CUDA out of memory"), "out_of_memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "out_of_memory"),
        (ValueError("a bug that speaks of memory, and quotes \udc80"), "internal_error"),
        (KeyError("another bug"), "internal_error"),
        (RuntimeError("CUDA error: an illegal instruction was encountered"), None),  # which ends the replica
    ],
)
def test_an_error_keeps_its_meaning(error, code):
    reply = Reply.model_validate_json(Reply(error=Error.of(error)).encoded())
    failure = failure_of(reply.error.exception(1))
    assert (failure and failure.code) == code
    if code == "invalid_input":
        assert failure == failure_of(error)


def test_a_faulty_gpu_is_known_by_its_own_rank():
    error = Error.of(torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered")).exception(3)
    assert summary(error) == "RuntimeError: rank 3 reported: CUDA error: uncorrectable ECC error encountered"


def test_a_result_arrives_exactly_even_with_a_metric_that_is_not_finite():
    result = PassResult(logprobs=[[-1 / 3]], top_count=1, loss=1e-30, metric_sums={"kl": math.inf})
    assert Reply.model_validate_json(Reply(result=result).encoded()).result == result
