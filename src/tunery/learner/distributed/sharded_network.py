"""The general path on a sharded base, which lets the leader's decoders and probes run as if it held the whole base.

Within a round, the ranks that share the base gather it together. Outside one, each use of the layers or of the output
head first has those ranks supply their shards. Sampling in this way gathers the whole base for each token.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch

from tunery.engine.grammar import Mask
from tunery.engine.model import LoadedModel
from tunery.learner.distributed.commands import Extent, Gather
from tunery.learner.distributed.ranks import Ranks
from tunery.learner.distributed.shards import Shards
from tunery.learner.general.network import Forwards, GeneralNetwork
from tunery.learner.head import Head
from tunery.learner.network import LoraWeights
from tunery.learner.paths import network_for


def shards_of(model: LoadedModel) -> Shards | None:
    """Return this rank's shards of the model, or None if it holds the whole model."""
    network = network_for(model)
    return network.shards if isinstance(network, ShardedNetwork) else None


class ShardedNetwork(GeneralNetwork):
    """A network whose weights are gathered as they are needed. All the ranks must create theirs together."""

    def __init__(self, model: LoadedModel, ranks: Ranks, shards: Shards) -> None:
        self.shards = shards
        self._ranks = ranks
        with shards.gathering("forward"):
            super().__init__(model)  # which measures the head with one pass
            measured = self.head
            no_weights = measured.weight_VM.new_empty(0, 0)
        self.head = _ShardedHead(no_weights, None, measured.scale, measured.softcap, gathered=self._gathered_head)

    def applying(self, weights: LoraWeights) -> Callable[[], AbstractContextManager[None]]:
        return partial(self._applying_for_one_pass, super().applying(weights))

    def _run(self, forwards: Forwards, attention: str, ids: torch.Tensor, **inputs: object) -> torch.Tensor:
        with self._gathering("forward"):
            return super()._run(forwards, attention, ids, **inputs)

    @contextmanager
    def _applying_for_one_pass(self, applying: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        with self._gathering("forward"), applying():
            yield

    @contextmanager
    def _gathered_head(self) -> Iterator[Head]:
        with self._gathering("head"):
            layer = self._network.get_output_embeddings()
            yield Head(layer.weight, layer.bias, self.head.scale, self.head.softcap)

    @contextmanager
    def _gathering(self, extent: Extent) -> Iterator[None]:
        if self.shards.is_gathering:
            yield
            return
        message = Gather(extent=extent).encoded()
        for rank in range(1, self.shards.count):  # only the leader computes outside a round
            self._ranks.send(message, rank)
        with self.shards.gathering(extent):
            yield


@dataclass(frozen=True)
class _ShardedHead(Head):
    """Stands for a head whose weights exist only within `gathered`. Its own weights give only a type and a device."""

    gathered: Callable[[], AbstractContextManager[Head]] = field(kw_only=True)

    def logits(self, hidden_NM: torch.Tensor) -> torch.Tensor:
        with self.gathered() as head:
            return head.logits(hidden_NM)

    def logprobs(
        self, hidden_NM: torch.Tensor, targets_N: torch.Tensor, temperature: float, masks: Iterator[Mask] | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        with self.gathered() as head:
            return head.logprobs(hidden_NM, targets_N, temperature, masks)
