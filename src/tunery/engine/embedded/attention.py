"""The attention that transformers calls in the engine: each sequence's tokens attend to that sequence's KV cache.

Tensor names end in their axes: H heads, K key heads, G query heads of one key head, T tokens, C tokens of context,
D head size, S sequences.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from tunery.engine.embedded.kv_cache import PLACED_SEGMENTS

IMPLEMENTATION = "tunery"
# Where attention scores must be held in memory, only this many tokens' are held at once.
SCORED_TOKENS = 16


@dataclass(frozen=True)
class _Scoring:
    """How one layer turns its queries' and keys' products into attention weights."""

    scale: float
    window: int | None  # how many tokens each one sees, itself included
    softcap: float | None  # the bound to which tanh squeezes a score
    sinks_H: torch.Tensor | None  # a score for attending to nothing

    @property
    def has_fused_kernel(self) -> bool:
        return self.softcap is None and self.sinks_H is None

    def visible(self, cache: torch.Tensor, position: int) -> torch.Tensor:
        """Drop the tokens of `cache` that are too early for the window of the token at `position`."""
        return cache[..., max(0, position + 1 - self.window) :, :] if self.window else cache

    def weights(self, scores_KGTC: torch.Tensor, mask_TC: torch.Tensor | None = None) -> torch.Tensor:
        if self.softcap is not None:
            scores_KGTC = (scores_KGTC / self.softcap).tanh() * self.softcap
        if mask_TC is not None:
            scores_KGTC = scores_KGTC.where(mask_TC, -torch.inf)
        if self.sinks_H is None:
            return scores_KGTC.softmax(-1)
        sinks_KGT1 = self.sinks_H.view(*scores_KGTC.shape[:2], 1, 1).expand(*scores_KGTC.shape[:3], 1)
        return torch.cat([scores_KGTC, sinks_KGT1.to(scores_KGTC)], dim=-1).softmax(-1)[..., :-1]


def _window_in_place_of_mask(local_size: int | None = None, **_: object) -> int | None:
    """Give transformers a layer's sliding window as its mask. Some models name their window only in their masks."""
    return local_size


def _attend(
    layer: Any,
    queries_1HTD: torch.Tensor,
    keys_1HTD: torch.Tensor,
    values_1HTD: torch.Tensor,
    attention_mask: int | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: object,
) -> tuple[torch.Tensor, None]:
    """Compute one layer's attention for transformers, and store the new keys and values."""
    scoring = _Scoring(scaling or queries_1HTD.shape[-1] ** -0.5, attention_mask, softcap, s_aux)
    # Layers that are given an earlier layer's keys and values write them to the same place, so they are held once.
    attributes = vars(layer)
    shares = attributes.get("is_kv_shared_layer") or attributes.get("store_full_length_kv")
    place = layer.layer_type if shares else layer
    value_size = values_1HTD.shape[-1]
    if missing := keys_1HTD.shape[-1] - value_size:  # as in multi-head latent attention
        values_1HTD = pad(values_1HTD, (0, missing))
    new_entries = torch.stack([keys_1HTD, values_1HTD])
    outputs = []
    for prompt, neighbours in itertools.groupby(PLACED_SEGMENTS.get(), lambda placed: placed[0].cache.prompt):
        queries = []
        caches = []
        for segment, tokens in neighbours:
            queries.append(queries_1HTD[:, :, tokens])
            caches.append(segment.cache.write(place, new_entries[..., tokens, :]))
        if prompt:
            prompt_cache = prompt.layers[place][..., : prompt.length, :]
            outputs.append(_attend_branches(torch.cat(queries, dim=2), prompt_cache, caches, scoring))
        else:
            outputs += [_attend_alone(*own, scoring) for own in zip(queries, caches, strict=True)]
    return torch.cat(outputs, dim=2)[..., :value_size].transpose(1, 2).contiguous(), None


def _attend_alone(queries_1HTD: torch.Tensor, cache: torch.Tensor, scoring: _Scoring) -> torch.Tensor:
    """Attend from one sequence's new tokens to one layer of its KV cache, which ends with those tokens."""
    count = queries_1HTD.shape[2]
    keys, values = scoring.visible(cache, cache.shape[-2] - count).unbind()
    if count == 1 and scoring.has_fused_kernel:
        return scaled_dot_product_attention(queries_1HTD, keys, values, scale=scoring.scale, enable_gqa=True)
    start = keys.shape[2] - count
    mask_TC = keys.new_ones(count, start + count, dtype=torch.bool).tril(start)
    if scoring.window:
        mask_TC = mask_TC.triu(start - scoring.window + 1)
    queries_KGTD = queries_1HTD[0].unflatten(0, (keys.shape[1], -1))
    if scoring.has_fused_kernel:
        # Query heads that share a key head are passed as extra queries of one head. For a mask with grouped heads, CUDA
        # has no fused kernel and would hold every attention score at once.
        mask = mask_TC.repeat(queries_KGTD.shape[1], 1)
        folded = queries_KGTD.flatten(1, 2)[None]
        return scaled_dot_product_attention(folded, keys, values, mask, scale=scoring.scale).reshape(queries_1HTD.shape)
    attended = []
    for some_KGTD, mask in zip(queries_KGTD.split(SCORED_TOKENS, dim=2), mask_TC.split(SCORED_TOKENS), strict=True):
        weights_KGTC = scoring.weights(_grouped_product(some_KGTD * scoring.scale, keys[0].mT), mask)
        attended.append(_grouped_product(weights_KGTC, values[0]))
    return torch.cat(attended, dim=2).flatten(0, 1)[None]


def _attend_branches(
    queries_1HSD: torch.Tensor, prompt_cache: torch.Tensor, caches: list[torch.Tensor], scoring: _Scoring
) -> torch.Tensor:
    """Attend from one new token of each branch to the prompt, which is read once for all, and to the branch's own."""
    position = caches[0].shape[-2] - 1  # within a branch
    prompt_keys_KCD, prompt_values_KCD = scoring.visible(prompt_cache, prompt_cache.shape[-2] + position)[:, 0]
    caches = [scoring.visible(cache, position) for cache in caches]
    key_heads, prompt_length, _ = prompt_keys_KCD.shape
    queries_KGSD = queries_1HSD[0].unflatten(0, (key_heads, -1)) * scoring.scale
    prompt_scores_KGSC = _grouped_product(queries_KGSD, prompt_keys_KCD.mT)
    own_scores = [
        torch.bmm(queries_KGD, cache[0, 0].mT)
        for queries_KGD, cache in zip(queries_KGSD.unbind(2), caches, strict=True)
    ]
    weights_KGSC = scoring.weights(torch.cat([prompt_scores_KGSC, torch.stack(own_scores, dim=2)], dim=-1))
    from_prompt_KGSD = _grouped_product(weights_KGSC[..., :prompt_length], prompt_values_KCD)
    from_own = [
        torch.bmm(weights_KGC, cache[1, 0])
        for weights_KGC, cache in zip(weights_KGSC[..., prompt_length:].unbind(2), caches, strict=True)
    ]
    return (from_prompt_KGSD + torch.stack(from_own, dim=2)).flatten(0, 1)[None]


def _grouped_product(rows_KGTX: torch.Tensor, matrix_KXY: torch.Tensor) -> torch.Tensor:
    """Multiply every query head's rows by its key head's matrix, without copying the matrix for each."""
    product_KGTY: torch.Tensor = (rows_KGTX.flatten(1, 2) @ matrix_KXY).unflatten(1, rows_KGTX.shape[1:3])
    return product_KGTY


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _window_in_place_of_mask)
