"""One forward pass over many sequences, each with its own length, cache and adapter.

The new tokens of all of them are laid end to end, with no padding. transformers runs the model, and calls
the attention function here, which sends each sequence's tokens to that sequence's own cache.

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
class Context:
    """The keys and values of the tokens that a sequence has read."""

    memory: torch.Tensor  # layers, keys or values, 1, heads, tokens, head size
    length: int = 0

    def start_of(self, length: int) -> "Context":
        """A copy of its first tokens."""
        return Context(self.memory[..., :length, :].clone(), length)

    def make_room(self, more: int) -> None:
        """It grows with the answer, since most answers are far shorter than their limit."""
        *outer, capacity, head_size = self.memory.shape
        if (needed := self.length + more) > capacity:
            larger = self.memory.new_empty(*outer, needed + max(64, needed // 4), head_size)
            larger[..., : self.length, :] = self.memory[..., : self.length, :]
            self.memory = larger


@dataclass(frozen=True)
class Feed:
    context: Context
    lora: Lora
    token_ids: Sequence[int]


class Batcher:
    """Takes over `model`'s network, which is then of no use to anything else."""

    def __init__(self, model: LoadedModel) -> None:
        self._network = network = model.network
        config = network.config
        # These kinds change with the longest sequence in a pass, so one request would alter another's answer.
        if (rope := (getattr(config, "rope_parameters", None) or {}).get("rope_type")) in ("dynamic", "longrope"):
            raise ValueError(f"the embedded engine cannot run a model with {rope} position encoding")
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        self._shape = (config.num_hidden_layers, 2, 1, heads, 0, head_size)
        self._like = torch.empty(0, dtype=network.dtype, device=network.device)
        probe = [1, 2, 3, 4, 5]
        with torch.inference_mode():
            expected_V = network(self._tensor([probe])).logits[0, -1]
        network.set_attn_implementation("tunery")
        self.layers = SharedLayers(network)
        self._check(probe, expected_V)

    def new_context(self) -> Context:
        return Context(self._like.new_empty(self._shape))

    @torch.inference_mode()
    def forward(self, feeds: Sequence[Feed]) -> torch.Tensor:
        """The logits after each feed's last token. Feeds of one adapter cost less when side by side."""
        ends = list(itertools.accumulate(len(feed.token_ids) for feed in feeds))
        places = [(feed, slice(end - len(feed.token_ids), end)) for feed, end in zip(feeds, ends, strict=True)]
        for feed in feeds:
            feed.context.make_room(len(feed.token_ids))
        self.layers.spans = []
        for lora, run in itertools.groupby(places, lambda place: place[0].lora):
            slices = [tokens for _, tokens in run]
            if lora is not NO_ADAPTER:
                self.layers.spans.append((lora, slice(slices[0].start, slices[-1].stop)))
        positions = [feed.context.length + at for feed in feeds for at in range(len(feed.token_ids))]
        logits_SV: torch.Tensor = self._network(
            input_ids=self._tensor([[token_id for feed in feeds for token_id in feed.token_ids]]),
            position_ids=self._tensor([positions]),
            logits_to_keep=self._tensor(ends) - 1,
            use_cache=False,
            places=places,
        ).logits[0]
        for feed in feeds:
            feed.context.length += len(feed.token_ids)
        return logits_SV

    def _check(self, probe: list[int], expected_V: torch.Tensor) -> None:
        """Warms the kernels, and stops a model that keeps state of some other kind from answering wrongly."""
        context = self.new_context()
        self.forward([Feed(context, NO_ADAPTER, probe[:-1])])
        found_V = self.forward([Feed(context, NO_ADAPTER, probe[-1:])])[0]
        tolerance = 1e-3 if found_V.dtype == torch.float32 else 0.2
        if not (found_V - expected_V).float().norm() <= tolerance * expected_V.float().norm():
            raise ValueError(f"the embedded engine cannot run the {self._network.config.model_type} architecture")

    def _tensor(self, values: Sequence[object]) -> torch.Tensor:
        return torch.tensor(values, device=self._like.device)


def _attend(
    layer: Any,
    queries_1HTD: torch.Tensor,
    keys_1HTD: torch.Tensor,
    values_1HTD: torch.Tensor,
    _mask: None,
    *,
    places: list[tuple[Feed, slice]],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[torch.Tensor, None]:
    new = torch.stack([keys_1HTD, values_1HTD])
    outputs = []
    for feed, tokens in places:
        start, count = feed.context.length, tokens.stop - tokens.start
        memory = feed.context.memory[layer.layer_idx, ..., : start + count, :]
        memory[..., start:, :] = new[..., tokens, :]
        keys, values = memory.unbind()
        queries = queries_1HTD[:, :, tokens]
        if count == 1 and not sliding_window:
            outputs.append(scaled_dot_product_attention(queries, keys, values, scale=scaling, enable_gqa=True))
            continue
        visible = new.new_ones(count, start + count, dtype=torch.bool).tril(start)
        visible = visible.triu(start - sliding_window + 1) if sliding_window else visible
        # The heads that share a key are passed as more queries. Given a mask and grouped heads, CUDA has no fused
        # kernel, and holds every score at once.
        folded = queries.unflatten(1, (keys.shape[1], -1)).flatten(2, 3)
        visible = visible.repeat(folded.shape[2] // count, 1)
        read = scaled_dot_product_attention(folded, keys, values, visible, scale=scaling)
        outputs.append(read.unflatten(2, (-1, count)).flatten(1, 2))
    return torch.cat(outputs, dim=2).transpose(1, 2), None


AttentionInterface.register("tunery", _attend)
