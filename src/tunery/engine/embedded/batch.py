"""Runs one forward pass over many sequences, each with its own length, KV cache and adapter.

The new tokens of all the sequences are laid end to end, with no padding. transformers runs the model and calls
`_attend`, which makes each sequence's tokens attend only to that sequence's KV cache.

Tensor names end in their axes: H heads, K key heads, G query heads of one key head, T tokens, C tokens of context,
D head size, S sequences, V vocabulary.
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


@dataclass(eq=False)
class KVCache:
    """One sequence's KV cache. The first `length` tokens are filled, and the tensor may have room for more."""

    tensor: torch.Tensor  # axes: layers, keys or values, 1, heads, tokens, head size
    length: int = 0
    # The tokens that come before this cache's own. The answers to one prompt share that prompt's cache in this way.
    prompt: "KVCache | None" = None

    @property
    def position(self) -> int:
        """The position in its sequence of the next token."""
        return self.length + (self.prompt.length if self.prompt else 0)

    def branch(self) -> "KVCache":
        """Return an empty cache that continues this one, which must not grow afterwards.

        Branches take one token a pass, and those of one cache that are in the same pass must be equally long.
        """
        return KVCache(self.tensor[..., :0, :].clone(), prompt=self)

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
        self.device: torch.device = network.device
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
            positions += range(segment.cache.position, segment.cache.position + count)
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
        return torch.tensor(values, device=self.device)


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
    """Compute one layer's attention for transformers, and store the new keys and values."""
    new_entries = torch.stack([keys_1HTD, values_1HTD])
    outputs = []
    for prompt, neighbours in itertools.groupby(placed_segments, lambda placed: placed[0].cache.prompt):
        queries = []
        caches = []
        for segment, tokens in neighbours:
            start = segment.cache.length
            layer_cache = segment.cache.tensor[layer.layer_idx, ..., : start + tokens.stop - tokens.start, :]
            layer_cache[..., start:, :] = new_entries[..., tokens, :]
            queries.append(queries_1HTD[:, :, tokens])
            caches.append(layer_cache)
        if prompt:
            prompt_cache = prompt.tensor[layer.layer_idx, ..., : prompt.length, :]
            outputs.append(_attend_branches(torch.cat(queries, dim=2), prompt_cache, caches, scaling, sliding_window))
        else:
            outputs += [_attend_alone(*own, scaling, sliding_window) for own in zip(queries, caches, strict=True)]
    return torch.cat(outputs, dim=2).transpose(1, 2), None


def _attend_alone(
    queries_1HTD: torch.Tensor, cache: torch.Tensor, scaling: float | None, sliding_window: int | None
) -> torch.Tensor:
    """Attend from one sequence's new tokens to one layer of its KV cache, which ends with those tokens."""
    keys, values = cache.unbind()
    count = queries_1HTD.shape[2]
    if count == 1 and not sliding_window:
        return scaled_dot_product_attention(queries_1HTD, keys, values, scale=scaling, enable_gqa=True)
    start = keys.shape[2] - count
    mask = keys.new_ones(count, start + count, dtype=torch.bool).tril(start)
    if sliding_window:
        mask = mask.triu(start - sliding_window + 1)
    # Query heads that share a key head are passed as extra queries of one head. For a mask with grouped heads, CUDA
    # has no fused kernel and would hold every attention score at once.
    folded_queries = queries_1HTD.unflatten(1, (keys.shape[1], -1)).flatten(2, 3)
    mask = mask.repeat(folded_queries.shape[2] // count, 1)
    attended = scaled_dot_product_attention(folded_queries, keys, values, mask, scale=scaling)
    return attended.reshape(queries_1HTD.shape)


def _attend_branches(
    queries_1HSD: torch.Tensor,
    prompt_cache: torch.Tensor,
    caches: list[torch.Tensor],
    scaling: float | None,
    sliding_window: int | None,
) -> torch.Tensor:
    """Attend from one new token of each branch to the prompt, which is read once for all, and to the branch's own."""
    prompt_keys_KCD, prompt_values_KCD = prompt_cache[:, 0]
    key_heads, prompt_length, head_size = prompt_keys_KCD.shape
    queries_KGSD = queries_1HSD[0].unflatten(0, (key_heads, -1)) * (scaling or head_size**-0.5)
    prompt_scores_KGSC = (queries_KGSD.flatten(1, 2) @ prompt_keys_KCD.mT).unflatten(1, (-1, len(caches)))
    own_scores = [
        torch.bmm(queries_KGD, cache[0, 0].mT)
        for queries_KGD, cache in zip(queries_KGSD.unbind(2), caches, strict=True)
    ]
    scores_KGSC = torch.cat([prompt_scores_KGSC, torch.stack(own_scores, dim=2)], dim=-1)
    if sliding_window:
        scores_KGSC[..., :-sliding_window] = -torch.inf
    weights_KGSC = scores_KGSC.softmax(-1)
    from_prompt = weights_KGSC[..., :prompt_length].flatten(1, 2) @ prompt_values_KCD
    from_own = [
        torch.bmm(weights_KGC, cache[1, 0])
        for weights_KGC, cache in zip(weights_KGSC[..., prompt_length:].unbind(2), caches, strict=True)
    ]
    attended_KGSD = from_prompt.view(queries_KGSD.shape) + torch.stack(from_own, dim=2)
    attended_1HSD: torch.Tensor = attended_KGSD.flatten(0, 1)[None]
    return attended_1HSD


AttentionInterface.register("tunery", _attend)
