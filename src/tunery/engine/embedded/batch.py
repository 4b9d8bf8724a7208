"""Runs one forward pass over many sequences, each with its own length, KV cache and adapter.

The new tokens of all the sequences are laid end to end, with no padding. transformers runs the model, and the layers
that mix tokens are replaced by those of `attention.py` and `recurrence.py`, which keep the sequences apart.

Tensor names end in their axes: S sequences, V vocabulary.
"""

import math
from collections.abc import Sequence

import torch
from transformers.cache_utils import get_layer_types_and_kwargs

from tunery.engine.embedded.attention import IMPLEMENTATION
from tunery.engine.embedded.kv_cache import KVCache, PlacedSegments, Segment
from tunery.engine.embedded.recurrence import wrap_recurrent_layers
from tunery.engine.linear import NO_ADAPTER, SharedLayers
from tunery.engine.model import LoadedModel

# transformers' names for the kinds of layer that the engine runs. The others, such as chunked or sparse attention,
# differ from these only in long sequences, which the check at the start would not notice.
LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention", "conv", "hybrid", "hybrid_sliding", "dummy"}
PROBE = [1, 2, 3, 4, 5, 6]


class UnsupportedModelError(ValueError):
    """The embedded engine cannot give this model's exact answers."""

    def __init__(self, model: LoadedModel, reason: str) -> None:
        super().__init__(f"the embedded engine cannot run the {model.architecture.model_type} architecture: {reason}")


class Batcher:
    """Runs forward passes over segments. It modifies the model's network, which nothing else can use afterwards."""

    def __init__(self, model: LoadedModel) -> None:
        self._network = network = model.network
        self.device: torch.device = network.device
        _check_configuration(model)
        with torch.inference_mode():
            expected_V = network(self._tensor([PROBE]), use_cache=False).logits[0, -1].float()
        network.set_attn_implementation(IMPLEMENTATION)
        self.layers = SharedLayers(network)
        wrap_recurrent_layers(network.get_decoder(), self.layers)
        try:
            actual_V, cache = self._probe()
        except (AttributeError, LookupError, RuntimeError, TypeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise UnsupportedModelError(
                model, f"its layers cannot be run on a batch of sequences ({error!r})"
            ) from error
        tolerance = 1e-3 if network.dtype == torch.float32 else 0.2
        if not (actual_V - expected_V).norm() <= tolerance * expected_V.norm():
            raise UnsupportedModelError(model, "in a batch of sequences, its logits differ from transformers' own")
        if not cache.layers:
            raise UnsupportedModelError(model, "it has no attention layer")
        token_bytes = sum(tensor[..., 0, :].nbytes for tensor in cache.layers.values())
        state_bytes = sum(tensor.nbytes for state in cache.state.values() for tensor in state if tensor is not None)
        # A sequence's recurrent state takes as much memory as this many tokens of KV cache.
        self.state_tokens = math.ceil(state_bytes / token_bytes)

    def new_cache(self) -> KVCache:
        return KVCache()

    @torch.inference_mode()
    def forward(self, segments: Sequence[Segment]) -> torch.Tensor:
        """Add the segments to their KV caches, and return the logits after each segment's last token.

        The pass is faster when the segments that share an adapter are next to each other.
        """
        token_ids: list[int] = []
        positions: list[int] = []
        placed_segments: PlacedSegments = []
        for segment in segments:
            count = len(segment.token_ids)
            segment.cache.reserve(count)
            placed_segments.append((segment, slice(len(token_ids), len(token_ids) + count)))
            token_ids += segment.token_ids
            positions += range(segment.cache.position, segment.cache.position + count)
        self.layers.apply((segment.lora, len(segment.token_ids)) for segment in segments)
        logits_SV: torch.Tensor = self._network(
            input_ids=self._tensor([token_ids]),
            position_ids=self._tensor([positions]),
            logits_to_keep=self._tensor([tokens.stop - 1 for _, tokens in placed_segments]),
            use_cache=False,
            placed_segments=placed_segments,
        ).logits[0]
        for segment in segments:
            segment.cache.length += len(segment.token_ids)
        return logits_SV

    def _probe(self) -> tuple[torch.Tensor, KVCache]:
        """Return the logits after `PROBE` and its cache. It is read in pieces, each behind another sequence's tokens.

        A model that mixes tokens in a way unknown to the engine then gives wrong logits. The kernels also warm up.
        """
        neighbour = self.new_cache()
        cache = self.new_cache()
        for piece in (PROBE[:3], PROBE[3:-1], PROBE[-1:]):
            other_ids = [token_id + len(PROBE) for token_id in piece]
            logits_SV = self.forward([Segment(neighbour, NO_ADAPTER, other_ids), Segment(cache, NO_ADAPTER, piece)])
        return logits_SV[1].float(), cache

    def _tensor(self, values: Sequence[object]) -> torch.Tensor:
        return torch.tensor(values, device=self.device)


def _check_configuration(model: LoadedModel) -> None:
    """Refuse a model whose answers would be wrong only in long sequences."""
    config = model.network.config.get_text_config()
    layer_types, _ = get_layer_types_and_kwargs(config)
    if unknown := set(layer_types) - LAYER_TYPES:
        raise UnsupportedModelError(model, f"it has layers of the type {min(unknown)}")
    # Past the model's own limit, this encoding depends on the longest sequence in a pass.
    is_dynamic = (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "dynamic"
    if is_dynamic and model.entry.context_length > config.max_position_embeddings:
        limit = f"{config.max_position_embeddings:,} tokens"
        raise UnsupportedModelError(model, f"its dynamic position encoding allows a context of at most {limit}")
