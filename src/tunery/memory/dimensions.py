"""The sizes of a decoder's layers, read from its configuration."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from tunery.families.architecture import Architecture
from tunery.families.layers import Layer, attention, mlp
from tunery.families.long_rope import short_context


@dataclass(frozen=True)
class LayerTotals:
    """Sums over a model's decoder layers. They leave out the experts of a mixture of experts."""

    linear_weights: int
    adapter_weights: int  # at rank 1, on the layers that a job trains
    linear_outputs: int
    widest_outputs: int  # the most `linear_outputs` of any one layer
    cached: int  # as in `Layer`
    state: int = 0
    embedding: int = 0

    @classmethod
    def of(cls, layers: list[Layer], architecture: Architecture) -> Self:
        linear = [(name, shape) for layer in layers for name, shape in layer.linear.items()]
        widths = [sum(outputs for outputs, inputs in layer.linear.values() if inputs) for layer in layers]
        return cls(
            linear_weights=sum(outputs * inputs for _, (outputs, inputs) in linear),
            adapter_weights=sum(sum(shape) for name, shape in linear if architecture.family.trains(name)),
            linear_outputs=sum(widths),
            widest_outputs=max(widths),
            cached=sum(layer.cached for layer in layers),
            state=sum(layer.state for layer in layers),
            embedding=sum(layer.embedding for layer in layers),
        )


@dataclass(frozen=True)
class Dimensions:
    """The shape of a text model. The `*_weights` properties count parameters, not bytes."""

    layers: int
    hidden: int
    inner: int  # the width of an MLP, or of one expert
    heads: int
    key_heads: int  # key-value heads, which are fewer than `heads` under grouped-query attention
    head_size: int
    vocabulary: int
    tied: bool  # whether the output head shares the embedding's weights
    model_type: str
    experts: int = 1  # MLPs in each layer
    fast_path: bool = True  # see `Family.fast_path`
    active_experts: int = 1  # those of the `experts` that each token passes through
    # Set if the layers are not all like Llama's, and so cannot be worked out from the sizes above.
    counted: LayerTotals | None = field(default=None, repr=False)
    short_rope_context: int = field(default=0, repr=False)  # see `families/long_rope.py`

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        """Read the contents of a `config.json`. Raise `ValueError` if a size is not a positive whole number."""
        architecture = Architecture.of(config)
        text = architecture.text_config(config)
        model = cls(
            layers=text.layers,
            hidden=text.hidden,
            inner=text.size("moe_intermediate_size", default=text.inner) if text.experts else text.inner,
            heads=text.heads,
            key_heads=text.key_heads,
            head_size=text.head_size,
            vocabulary=text.size("vocab_size", default=50_000),
            tied=bool(text.values.get("tie_word_embeddings", True)),
            model_type=architecture.model_type,
            experts=text.experts or 1,
            fast_path=architecture.family.fast_path,
            active_experts=text.size("num_experts_per_tok", "top_k_experts", default=1) if text.experts else 1,
            short_rope_context=short_context(text.values),
        )
        layers = [architecture.family.describe_layer(text, index) for index in range(text.layers)]
        totals = LayerTotals.of(layers, architecture)
        return model if totals == model.totals else replace(model, counted=totals)

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.of(json.loads((folder / "config.json").read_bytes()))

    @cached_property
    def architecture(self) -> Architecture:
        return Architecture.of({"model_type": self.model_type})

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_size

    @property
    def totals(self) -> LayerTotals:
        if self.counted:
            return self.counted
        shapes = (attention(self.hidden, self.query_width, self.key_width) | mlp(self.hidden, self.inner)).values()
        width = sum(outputs for outputs, _ in shapes)
        return LayerTotals(
            linear_weights=self.layers * sum(outputs * inputs for outputs, inputs in shapes),
            adapter_weights=self.layers * sum(map(sum, shapes)),
            linear_outputs=self.layers * width,
            widest_outputs=width,
            cached=self.layers * 2 * self.key_width,
        )

    @property
    def head_weights(self) -> int:
        """The parameters of the output head."""
        return self.hidden * self.vocabulary

    @property
    def expert_weights(self) -> int:
        """The parameters of all the experts, or 0 in a dense model."""
        return self.layers * self.experts * 3 * self.hidden * self.inner if self.experts > 1 else 0

    @property
    def body_weights(self) -> int:
        """The parameters of the decoder layers' attention, MLPs and experts."""
        return self.totals.linear_weights + self.expert_weights

    @property
    def active_weights(self) -> int:
        """Those of the `body_weights` that each token passes through."""
        return self.totals.linear_weights + self.expert_weights * self.active_experts // self.experts

    @property
    def weights(self) -> int:
        return self.body_weights + self.totals.embedding + self.head_weights * (1 if self.tied else 2)

    def least_context(self, context_length: int) -> int:
        """Return how far an engine's context may be cut from `context_length` with no change of position encoding."""
        return self.short_rope_context + 1 if 0 < self.short_rope_context < context_length else 0

    def adapter_weights(self, rank: int) -> int:
        """Count the weights of a LoRA on the layers that a job trains."""
        return rank * self.totals.adapter_weights
