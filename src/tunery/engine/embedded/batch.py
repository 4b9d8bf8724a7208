"""Runs one forward pass over many sequences, each with its own length, KV cache and adapter.

The new tokens of all the sequences are laid end to end, with no padding. transformers runs the model and calls
`_attend`, which makes each sequence's tokens attend only to that sequence's KV cache.

Tensor names end in their axes: H heads, T tokens, D head size, S sequences, V vocabulary.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from tunery.engine.linear import NO_ADAPTER, Lora, SharedLayers
from tunery.engine.model import LoadedModel


@dataclass
class KVCache:
    """One sequence's KV cache. The first `length` tokens are filled, and the tensor may have room for more."""

    tensor: torch.Tensor  # axes: layers, keys or values, 1, heads, tokens, head size
    length: int = 0

    def copy_prefix(self, length: int) -> "KVCache":
        """Return a copy that holds only the first `length` tokens."""
        return KVCache(self.tensor[..., :length, :].clone(), length)

    def reserve(self, more: int) -> None:
        """Make room for `more` tokens. The cache grows as needed, since most answers end far short of their limit."""
        *outer, capacity, head_size = self.tensor.shape
        needed = self.length + more
        if needed > capacity:
            larger = self.tensor.new_empty(*outer, needed + max(64, needed // 4), head_size)
            larger[..., : self.length, :] = self.tensor[..., : self.length, :]
            self.tensor = larger


@dataclass(frozen=True)
class Segment:
    """The new tokens that one sequence adds to a forward pass: a chunk of its prompt, or its last sampled token."""

    cache: KVCache
    lora: Lora
    token_ids: Sequence[int]


class Batcher:
    """Runs forward passes over segments. It modifies the model's network, which nothing else can use afterwards."""

    def __init__(self, model: LoadedModel) -> None:
        self._network = network = model.network
        config = network.config
        # These kinds of RoPE depend on the longest sequence in a pass, so one request would alter another's answer.
        rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
        if rope in ("dynamic", "longrope"):
            raise ValueError(f"the embedded engine cannot run a model with {rope} position encoding")
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        shape = (config.num_hidden_layers, 2, 1, heads, 0, head_size)
        self._empty_cache = torch.empty(shape, dtype=network.dtype, device=network.device)
        probe = [1, 2, 3, 4, 5]
        with torch.inference_mode():
            expected_V = network(self._tensor([probe])).logits[0, -1]
        network.set_attn_implementation("tunery")
        self.layers = SharedLayers(network)
        self._warm_up_and_check(probe, expected_V)

    def new_cache(self) -> KVCache:
        return KVCache(self._empty_cache.clone())

    @torch.inference_mode()
    def forward(self, segments: Sequence[Segment]) -> torch.Tensor:
        """Add the segments to their KV caches, and return the logits after each segment's last token.

        The pass is faster when the segments that share an adapter are next to each other.
        """
        token_ids: list[int] = []
        positions: list[int] = []
        placed_segments = []  # each segment, with its slice of `token_ids`
        for segment in segments:
            count = len(segment.token_ids)
            segment.cache.reserve(count)
            placed_segments.append((segment, slice(len(token_ids), len(token_ids) + count)))
            token_ids += segment.token_ids
            positions += range(segment.cache.length, segment.cache.length + count)
        self.layers.spans = []
        for lora, neighbours in itertools.groupby(placed_segments, lambda placed: placed[0].lora):
            slices = [tokens for _, tokens in neighbours]
            if lora is not NO_ADAPTER:
                self.layers.spans.append((lora, slice(slices[0].start, slices[-1].stop)))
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

    def _warm_up_and_check(self, probe: list[int], expected_V: torch.Tensor) -> None:
        """Warm up the kernels, and refuse a model whose logits here differ from transformers' own.

        That happens when a model keeps state outside its KV cache, such as a convolution's.
        """
        cache = self.new_cache()
        self.forward([Segment(cache, NO_ADAPTER, probe[:-1])])
        actual_V = self.forward([Segment(cache, NO_ADAPTER, probe[-1:])])[0]
        tolerance = 1e-3 if actual_V.dtype == torch.float32 else 0.2
        if not (actual_V - expected_V).float().norm() <= tolerance * expected_V.float().norm():
            raise ValueError(f"the embedded engine cannot run the {self._network.config.model_type} architecture")

    def _tensor(self, values: Sequence[object]) -> torch.Tensor:
        return torch.tensor(values, device=self._empty_cache.device)


def _attend(
    layer: Any,
    queries_1HTD: torch.Tensor,
    keys_1HTD: torch.Tensor,
    values_1HTD: torch.Tensor,
    _mask: None,
    *,
    placed_segments: list[tuple[Segment, slice]],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[torch.Tensor, None]:
    """Compute one layer's attention for transformers, a segment at a time, and store the new keys and values."""
    new_entries = torch.stack([keys_1HTD, values_1HTD])
    outputs = []
    for segment, tokens in placed_segments:
        start = segment.cache.length
        count = tokens.stop - tokens.start
        layer_cache = segment.cache.tensor[layer.layer_idx, ..., : start + count, :]
        layer_cache[..., start:, :] = new_entries[..., tokens, :]
        keys, values = layer_cache.unbind()
        queries = queries_1HTD[:, :, tokens]
        if count == 1 and not sliding_window:
            outputs.append(scaled_dot_product_attention(queries, keys, values, scale=scaling, enable_gqa=True))
            continue
        mask = new_entries.new_ones(count, start + count, dtype=torch.bool).tril(start)
        if sliding_window:
            mask = mask.triu(start - sliding_window + 1)
        # Query heads that share a key head are passed as extra queries of one head. For a mask with grouped heads, CUDA
        # has no fused kernel and would hold every attention score at once.
        folded_queries = queries.unflatten(1, (keys.shape[1], -1)).flatten(2, 3)
        mask = mask.repeat(folded_queries.shape[2] // count, 1)
        attended = scaled_dot_product_attention(folded_queries, keys, values, mask, scale=scaling)
        outputs.append(attended.unflatten(2, (-1, count)).flatten(1, 2))
    return torch.cat(outputs, dim=2).transpose(1, 2), None


AttentionInterface.register("tunery", _attend)
