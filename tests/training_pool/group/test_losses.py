"""What the operator and the control plane are told when one of a replica's processes is lost."""

import pytest
import torch

from tunery.engine.card import GpuUnavailableError, smallest_card_bytes
from tunery.engine.faults import CannotLoadError
from tunery.learner.distributed import RankLostError
from tunery.schemas.pool_layouts import PoolGpus, PoolLayout
from tunery.training_pool.group.losses import loss_by_error, name_of


@pytest.mark.parametrize(
    ("process", "nodes", "ranks", "name"),
    [(1, 1, 2, "Rank 1"), (3, 2, 4, "Rank 3 on node 1"), (2, 2, 2, "Node 1"), (2, 2, None, "Node 1")],
)
def test_a_process_is_named_by_its_rank_if_it_has_one(process, nodes, ranks, name):
    layout = ranks and PoolLayout(nodes=nodes, per_node=2, learner_ranks=ranks)
    assert name_of(process, PoolGpus(nodes=nodes, per_node=2), layout) == name


@pytest.mark.parametrize("kind", [RankLostError, torch.distributed.DistNetworkError])
def test_a_broken_connection_blames_no_node_and_shows_no_address(kind):
    loss = loss_by_error(kind("Connection closed by peer [10.0.0.7]:4000"), "Rank 1", 0)
    assert (loss.node, loss.result) == (None, None)
    assert "10.0.0.7" not in loss.message


def loss_after(cause):
    """Return the loss when a gather fails, after which a sharded pass still tries to finish its other gathers."""
    error = RankLostError("Rank 1 of the learner has already lost the other ranks.")
    error.__context__ = RankLostError("Rank 1 of the learner has lost the other ranks.")
    error.__context__.__cause__ = cause
    return loss_by_error(error, "Rank 1", 0)


@pytest.mark.parametrize("kind", [torch.AcceleratorError, torch.OutOfMemoryError])
def test_a_gpu_that_fails_while_others_wait_for_it_is_the_cause(kind):
    loss = loss_after(kind("CUDA error: out of memory"))
    assert loss.message == f"Rank 1 failed: {kind.__name__}: CUDA error: out of memory"
    assert (loss.node, loss.result) == (0, None)


@pytest.mark.parametrize(
    ("name", "words"), [("ncclSystemError", "(ncclSystemError). With NCCL_DEBUG"), ("ncclRemoteError", "lost its")]
)
def test_an_error_of_nccls_own_is_named(name, words):
    loss = loss_after(torch.distributed.DistBackendError(f"NCCL error in: a.cpp:1\n{name}: No route to 10.0.0.7"))
    assert words in loss.message
    assert "10.0.0.7" not in loss.message
    assert loss.node is None


def test_a_followers_error_has_the_bearing_on_retries_that_the_leaders_would():
    def result(error):
        return loss_by_error(error, "Rank 1", 0).result

    assert result(CannotLoadError("base_model_failed", "No.")).error.code == "base_model_failed"
    assert result(GpuUnavailableError("No.")).error.code == "gpu_unavailable"
    assert result(KeyError("a")).crash.message == "Rank 1 failed: KeyError: 'a'"
    assert result(OSError("The disk failed.")) is None


def test_a_node_with_too_few_gpus_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(GpuUnavailableError, match="needs 4 GPUs on each node, and sees only 2"):
        smallest_card_bytes(4)
