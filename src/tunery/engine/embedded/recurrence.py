"""Runs the layers that keep a state in place of a KV cache: linear attention, state-space layers and convolutions.

Such a layer would carry one sequence's state into the next if it read a pass's tokens end to end. So it is called for
each chunk of a prompt, and once for neighbouring sequences that each decode a token.

Tensor names end in their axes: T tokens, E hidden size.
"""

import itertools
from typing import Any

import torch
from transformers.cache_utils import Cache, LinearAttentionLayer

from tunery.engine.embedded.kv_cache import PLACED_SEGMENTS, Segment
from tunery.engine.linear import SharedLayers


def wrap_recurrent_layers(text_model: Any, shared: SharedLayers) -> None:
    """Make each recurrent layer keep its state with each sequence. They all begin with a causal convolution."""
    for name, module in list(text_model.named_modules()):
        if hasattr(module, "layer_idx") and any(isinstance(child, torch.nn.Conv1d) for child in module.children()):
            text_model.set_submodule(name, _PerSequence(module, shared))


class _PerSequence(torch.nn.Module):
    def __init__(self, layer: Any, shared: SharedLayers) -> None:
        super().__init__()
        self._layer = layer
        self._shared = shared

    def forward(self, hidden_states: torch.Tensor, **_: object) -> torch.Tensor:
        def batch_of(placed: tuple[Segment, slice]) -> object:
            segment, _ = placed
            is_decoding = len(segment.token_ids) == 1 and segment.cache.position > 0
            return "decoding" if is_decoding else segment.cache

        spans_of_pass = self._shared.spans
        outputs = []
        for _batch, neighbours in itertools.groupby(PLACED_SEGMENTS.get(), batch_of):
            segments, slices = zip(*neighbours, strict=True)
            self._shared.apply((segment.lora, len(segment.token_ids)) for segment in segments)
            outputs.append(self._run(segments, hidden_states[0, slices[0].start : slices[-1].stop]))
        self._shared.spans = spans_of_pass
        return torch.cat(outputs)[None]

    def _run(self, segments: tuple[Segment, ...], inputs_TE: torch.Tensor) -> torch.Tensor:
        """Run the layer on equally long segments, and replace their sequences' states."""
        batched = LinearAttentionLayer()
        if segments[0].cache.position > 0:
            convolutions, recurrences = zip(*(segment.cache.state[self] for segment in segments), strict=True)
            batched.update_conv_state(torch.cat(convolutions))
            if recurrences[0] is not None:  # a plain convolution has none
                batched.update_recurrent_state(torch.cat(recurrences))
        cache = Cache(layers=[batched] * (self._layer.layer_idx + 1))
        outputs: torch.Tensor = self._layer(inputs_TE.unflatten(0, (len(segments), -1)), cache=cache)
        states = (batched.conv_states[0], batched.recurrent_states[0])
        for row, segment in enumerate(segments):
            # A view would keep the whole batch's states in memory while this sequence is paused.
            segment.cache.state[self] = [None if state is None else state[row, None].clone() for state in states]
        return outputs.flatten(0, 1)
