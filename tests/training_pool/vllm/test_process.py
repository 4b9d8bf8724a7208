"""The GPUs and the variables that each of a node's vLLM servers is started with."""

import pytest

from tunery.engine.card import ALLOCATOR
from tunery.schemas.pool_layouts import PoolLayout
from tunery.training_pool.vllm.process import NotStartedError, gpus_of_servers, server_environment

LEARNERS = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "a", "TORCH_NCCL_BLOCKING_WAIT": "1"}
ON_TWO_NODES = PoolLayout(nodes=2, per_node=4, learner_ranks=2, sampler_replicas=3, tensor_parallel=2)


@pytest.mark.parametrize(
    ("layout", "node", "gpus"),
    [
        (PoolLayout(), 0, [None]),
        (PoolLayout(nodes=2, learner_ranks=2), 1, []),
        (PoolLayout(nodes=2, sampler_replicas=1), 0, []),
        (ON_TWO_NODES, 0, [range(2, 4)]),
        (ON_TWO_NODES, 1, [range(2), range(2, 4)]),
    ],
)
def test_each_of_the_samplers_replicas_is_a_server_on_its_own_gpus(layout, node, gpus):
    assert gpus_of_servers(layout, node) == gpus


@pytest.mark.parametrize(
    ("visible", "own"), [(None, "2,3"), ("7,1,4,6", "4,6"), ("GPU-a,GPU-b,GPU-c,GPU-d", "GPU-c,GPU-d")]
)
def test_a_server_sees_only_its_own_gpus_and_nothing_of_the_learners_group(visible, own):
    inherited = {"HOME": "/home", **LEARNERS, **ALLOCATOR, **({"CUDA_VISIBLE_DEVICES": visible} if visible else {})}
    assert server_environment(inherited, "cuda", range(2, 4)) == {"HOME": "/home", "CUDA_VISIBLE_DEVICES": own}


def test_a_server_on_the_leaders_gpu_sees_what_the_leader_sees():
    assert server_environment({"CUDA_VISIBLE_DEVICES": "5", **LEARNERS}, "cuda", None) == {"CUDA_VISIBLE_DEVICES": "5"}


@pytest.mark.parametrize("visible", ["", "0,1,2"])
def test_a_server_whose_gpu_is_missing_does_not_start(visible):
    with pytest.raises(NotStartedError, match="GPUs is missing"):
        server_environment({"CUDA_VISIBLE_DEVICES": visible}, "cuda", range(2, 4))
