"""Samples in the training pool's own process, from a copy of the weights that the learner updates."""

from tunery.engine.grammar import compile_schemas
from tunery.engine.model import LoadedModel
from tunery.learner.paths import network_for
from tunery.training_pool.cache_room import CacheRoom
from tunery.training_pool.operations import Adapter
from tunery.training_pool.sampling.cohorts import Request
from tunery.training_pool.sampling.lane import Lane
from tunery.training_pool.sampling.types import Sampling


class EmbeddedSampler:
    """A `Sampler` that takes turns with the learner, a token at a time. Several adapters' tokens share a pass."""

    def __init__(self, model: LoadedModel) -> None:
        self.is_exact = not network_for(model).can_round
        self.batch_tokens = model.hardware.sampling_tokens
        self._model = model
        self._room = CacheRoom(self.batch_tokens)
        self._lanes: dict[Adapter, Lane] = {}

    def start(self, adapter: Adapter, sampling: Sampling) -> None:
        grammars = []
        if sampling.request.schemas:
            with adapter.turn(is_brief=True, sampling=sampling):
                grammars = compile_schemas(self._model, sampling.request.schemas)
        if adapter not in self._lanes:
            self._lanes[adapter] = Lane(self._model, self._room, adapter)
        self._lanes[adapter].add(Request(sampling, grammars, len(sampling.rows)))

    def forget(self, adapter: Adapter) -> None:
        if lane := self._lanes.pop(adapter, None):
            lane.close()
