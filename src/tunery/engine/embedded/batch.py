"""Runs one forward pass over many sequences, each with its own length, KV cache and adapter.

The new tokens of all the sequences are laid end to end, with no padding. transformers runs the model, and the layers
that mix tokens are replaced by those of `attention.py` and `recurrence.py`, which keep the sequences apart.

Tensor names end in their axes: S sequences, V vocabulary.
"""

import math
from collections.abc import Sequence

import torch

from tunery.engine.embedded.attention import IMPLEMENTATION
from tunery.engine.embedded.exactness import PROBE_TOKENS, check_model
from tunery.engine.embedded.kv_cache import PLACED_SEGMENTS, KVCache, Segment
from tunery.engine.embedded.recurrence import wrap_recurrent_layers
from tunery.engine.linear import SharedLayers
from tunery.engine.model import LoadedModel


class Batcher:
    """Runs forward passes over segments. It modifies the model's network, which nothing else can use afterwards."""

    def __init__(self, model: LoadedModel) -> None:
        self._network = network = model.network
        self.device: torch.device = network.device
        probe = model.ordinary_ids(PROBE_TOKENS)
        with torch.inference_mode():
            expected_V = network(self._tensor([probe]), use_cache=False).logits[0, -1]
        network.set_attn_implementation(IMPLEMENTATION)
        self.layers = SharedLayers(network)
        wrap_recurrent_layers(network.get_decoder(), self.layers)
        cache = check_model(model, self.forward, probe, expected_V)
        token_bytes = sum(tensor[..., 0, :].nbytes for tensor in cache.layers.values())
        state_bytes = sum(tensor.nbytes for state in cache.state.values() for tensor in state if tensor is not None)
        # A sequence's recurrent state takes as much memory as this many tokens of KV cache.
        self.state_tokens = math.ceil(state_bytes / token_bytes)

    def new_cache(self) -> KVCache:
        return KVCache()

    @torch.inference_mode()
    def forward(self, segments: Sequence[Segment]) -> torch.Tensor:
        """Add the segments to their KV caches, and return the logits after each segment's last token.

        A scored segment gives a row for each of its tokens. The pass is faster when the segments that share an
        adapter are next to each other.
        """
        token_ids: list[int] = []
        positions: list[int] = []
        placed_segments = []
        for segment in segments:
            count = len(segment.token_ids)
            segment.cache.reserve(count)
            placed_segments.append((segment, slice(len(token_ids), len(token_ids) + count)))
            token_ids += segment.token_ids
            positions += range(segment.cache.position, segment.cache.position + count)
        self.layers.apply((segment.lora, len(segment.token_ids)) for segment in segments)
        kept = [
            at for segment, tokens in placed_segments for at in range(tokens.stop - segment.logit_rows, tokens.stop)
        ]
        placing = PLACED_SEGMENTS.set(placed_segments)
        try:
            logits_SV: torch.Tensor = self._network(
                input_ids=self._tensor([token_ids]),
                position_ids=self._tensor([positions]),
                logits_to_keep=self._tensor(kept),
                use_cache=False,
            ).logits[0]
        finally:
            PLACED_SEGMENTS.reset(placing)
        for segment in segments:
            segment.cache.length += len(segment.token_ids)
        return logits_SV

    def _tensor(self, values: Sequence[object]) -> torch.Tensor:
        return torch.tensor(values, device=self.device)
