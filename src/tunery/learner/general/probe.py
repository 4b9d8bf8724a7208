"""Decides whether the general path may compute a shared prefix once, for an architecture that Tunery does not list.

That is exact only if tokens see each other through transformers' attention function alone, by the rules that a
`Layout` knows, and take their positions from `position_ids`.
"""

import logging

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tunery.engine.model import LoadedModel
from tunery.families.architecture import Architecture
from tunery.learner.general.network import GeneralNetwork
from tunery.learner.network import NO_LORA, Attention
from tunery.learner.trees import PrefixTree

logger = logging.getLogger(__name__)


def can_share_prefixes(model: LoadedModel, network: GeneralNetwork) -> bool:
    """Return whether the model gives the same results in a prefix tree as it does for each sequence alone."""
    text_type = model.network.config.get_text_config().model_type
    if model.architecture.is_listed and Architecture.of({"model_type": text_type}).is_listed:
        return True  # the tests show it, and in 16 bits rounding could fail the comparison below
    try:
        _check(model, network)
    except Exception as error:  # code that was not written for a layout may fail in any way
        logger.info("The %s architecture cannot share prefixes: %r", text_type, error)
        return False
    return True


class _WatchedTree(PrefixTree):
    """A tree that notes the window of each layer that attends over it."""

    def __init__(self, network: GeneralNetwork, sequences: list[list[int]]) -> None:
        super().__init__(network, sequences)
        self.windows: list[tuple[object, int | None]] = []

    def attend(self, layer: Attention, *projections: torch.Tensor) -> torch.Tensor:
        self.windows.append((layer.cache_key, layer.window or None))
        return super().attend(layer, *projections)


@torch.no_grad()
def _check(model: LoadedModel, network: GeneralNetwork) -> None:
    """Raise an error unless the model can share prefixes."""
    # A short trial cannot show a long window, or a state that fades slowly. The KV cache that the model needs does.
    caches = DynamicCache(config=model.network.config).layers
    if any(type(cache) not in (DynamicLayer, DynamicSlidingWindowLayer) for cache in caches):
        raise ValueError("a layer keeps a state besides its keys and values")
    ids = model.ordinary_ids(49)
    # A trunk, a branch that is laid out far from its prefix, and a sequence that shares nothing.
    sequences = [ids[:40], ids[:3] + ids[40:45], ids[45:]]
    tree = _WatchedTree(network, sequences)
    adapter = network.adapter(NO_LORA)
    hidden_LM = network.hidden_states(adapter, tree.ids_L, tree.positions_L, tree).float()
    if tree.windows != [(index, getattr(cache, "sliding_window", None)) for index, cache in enumerate(caches)]:
        raise ValueError("its layers do not each attend once, within the window of their KV cache")
    # On SmolLM2 in bfloat16, rounding gives an error of 0.02, and wrong positions give 0.3.
    tolerance = 1e-3 if model.network.dtype == torch.float32 else 0.1
    for sequence, path in zip(sequences, tree.paths, strict=True):
        expected_LM = network.padded_hidden_states(adapter, [sequence])[0].float()
        if not (hidden_LM[path] - expected_LM).norm() <= tolerance * expected_LM.norm():
            raise ValueError("a sequence's results in a prefix tree differ from its results alone")
