"""Refuses, as the engine starts, a model whose answers would differ from transformers' own."""

from collections.abc import Callable, Sequence

import torch
from transformers.cache_utils import get_layer_types_and_kwargs

from tunery.engine.embedded.kv_cache import KVCache, Segment
from tunery.engine.linear import NO_ADAPTER
from tunery.engine.model import LoadedModel

# transformers' names for the kinds of layer that the engine runs. Others, such as chunked or sparse attention, differ
# from these only in sequences that are too long to probe.
MIXING_LAYERS = {"full_attention", "sliding_attention", "linear_attention", "conv", "hybrid", "hybrid_sliding"}
STATELESS_LAYER = "dummy"  # an MLP alone, or attention to another layer's KV cache
PROBE_TOKENS = 6
# How far the logits may be from transformers' own, as a share of their size.
FLOAT32_TOLERANCE = 1e-3
HALF_PRECISION_TOLERANCE = 0.2

Forward = Callable[[Sequence[Segment]], torch.Tensor]


class UnsupportedModelError(ValueError):
    """The embedded engine cannot give this model's exact answers."""

    def __init__(self, model: LoadedModel, reason: str) -> None:
        super().__init__(f"the embedded engine cannot run the {model.architecture.model_type} architecture: {reason}")


def check_model(model: LoadedModel, forward: Forward, probe: list[int], expected_V: torch.Tensor) -> KVCache:
    """Return the cache that `forward` makes of `probe`, if it also gives the logits that transformers gave."""
    config = model.network.config.get_text_config()
    layer_types = [name for name in get_layer_types_and_kwargs(config)[0] if name != STATELESS_LAYER]
    if unknown := set(layer_types) - MIXING_LAYERS:
        raise UnsupportedModelError(model, f"it has layers of the type {min(unknown)}")
    # Past the model's own limit, this encoding depends on the longest sequence in a pass.
    is_dynamic = (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "dynamic"
    if is_dynamic and model.entry.context_length > config.max_position_embeddings:
        limit = f"{config.max_position_embeddings:,} tokens"
        raise UnsupportedModelError(model, f"its dynamic position encoding allows a context of at most {limit}")
    try:
        actual_V, cache = _read_in_pieces(forward, probe)
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedModelError(model, f"its layers cannot take a batch of sequences ({error!r})") from error
    if not cache.layers or len(cache.layers) + len(cache.state) < len(layer_types):
        raise UnsupportedModelError(model, "its layers mix tokens in a way that the engine does not know")
    tolerance = FLOAT32_TOLERANCE if actual_V.dtype == torch.float32 else HALF_PRECISION_TOLERANCE
    if not (actual_V - expected_V).float().norm() <= tolerance * expected_V.float().norm():
        raise UnsupportedModelError(model, "in a batch of sequences, its logits differ from transformers' own")
    return cache


def _read_in_pieces(forward: Forward, probe: list[int]) -> tuple[torch.Tensor, KVCache]:
    """Read `probe` in pieces, each behind another sequence's tokens. This also warms up the kernels."""
    neighbour = KVCache()
    cache = KVCache()
    for piece in (probe[:3], probe[3:-1], probe[-1:]):
        other_ids = [token_id + len(probe) for token_id in piece]
        logits_SV = forward([Segment(neighbour, NO_ADAPTER, other_ids), Segment(cache, NO_ADAPTER, piece)])
    return logits_SV[1], cache
