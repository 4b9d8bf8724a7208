"""The GPUs that a replica of a training pool is given, and how it divides them between its learner and its samplers.

A node is one pod, or the one machine. For a model that runs on a CPU, a process stands for each GPU.
"""

from typing import Self

from pydantic import ConfigDict, Field, model_validator

from tunery.schemas.base import Input

MAX_NODES = 32
MAX_GPUS_PER_NODE = 16


class PoolGpus(Input):
    """What a placement gives each replica of a training pool. The memory plan decides whatever is left open here."""

    model_config = ConfigDict(frozen=True)

    nodes: int = Field(1, ge=1, le=MAX_NODES)
    per_node: int = Field(1, ge=1, le=MAX_GPUS_PER_NODE)
    for_samplers: int | None = Field(None, ge=0, description="How many of all the GPUs sample, and do not learn.")
    sampler_replicas: int | None = Field(None, ge=1, description="How many copies of the model those GPUs hold.")
    always_shard: bool = Field(False, description="Whether the learner shards a model that would fit on one GPU.")

    @property
    def count(self) -> int:
        return self.nodes * self.per_node

    @model_validator(mode="after")
    def _can_be_divided(self) -> Self:
        if (self.for_samplers or 0) >= self.count:
            raise ValueError(f"the samplers' GPUs must be fewer than all {self.count}, so that the learner has one")
        if self.sampler_replicas and (not self.for_samplers or self.for_samplers % self.sampler_replicas):
            raise ValueError("the samplers' GPUs must be set to a multiple of their replicas")
        return self


ONE_GPU = PoolGpus()


class PoolLayout(Input):
    """What each of a replica's GPUs does. They are numbered node by node: the learner's first, then the samplers'.

    Rank 0, on node 0, is the leader. It takes the runners' operations, and holds the adapters. A sampler's replica
    never spans two nodes. With no samplers of its own, the pool samples on the leader's GPU.
    """

    nodes: int = Field(1, ge=1, le=MAX_NODES)
    per_node: int = Field(1, ge=1, le=MAX_GPUS_PER_NODE)
    learner_ranks: int = Field(1, ge=1)
    ranks_per_copy: int = Field(1, ge=1, description="Above 1, so many consecutive ranks share a copy, with FSDP2.")
    sampler_replicas: int = Field(0, ge=0, description="vLLM's data parallelism, over all nodes.")
    tensor_parallel: int = Field(1, ge=1, description="The GPUs of each of the samplers' replicas.")
    explanation: str = Field("", max_length=1000, description="The layout and the reasons for it, in words.")

    @property
    def is_sharded(self) -> bool:
        return self.ranks_per_copy > 1

    def ranks_on(self, node: int) -> range:
        """Return the learner's ranks on a node. They have that node's first GPUs, in order."""
        first = node * self.per_node
        return range(first, max(first, min(first + self.per_node, self.learner_ranks)))

    def sampler_gpus_on(self, node: int) -> range:
        """Return the samplers' GPUs on a node, numbered from 0 among that node's own."""
        end = self.learner_ranks + self.sampler_replicas * self.tensor_parallel - node * self.per_node
        return range(len(self.ranks_on(node)), min(self.per_node, end))
