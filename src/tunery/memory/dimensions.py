"""The sizes of a decoder's layers, read from its configuration."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tunery.families.architecture import Architecture


@dataclass(frozen=True)
class Dimensions:
    """A model's shape. The `*_weights` properties count parameters, not bytes."""

    layers: int
    hidden: int
    inner: int  # the width of an MLP
    heads: int
    key_heads: int  # key-value heads, which are fewer than `heads` under grouped-query attention
    head_size: int
    vocabulary: int
    tied: bool  # whether the output head shares the embedding's weights
    model_type: str
    experts: int = 1  # MLPs in each layer
    fast_path: bool = True  # see `Family.fast_path`

    @classmethod
    def of(cls, config: dict[str, Any]) -> Self:
        """Read the contents of a `config.json`. A size that is missing gets a default that suits a small model."""
        model_type = config.get("model_type", "")
        fast_path = Architecture.of(config).family.fast_path
        config = config | (config.get("text_config") or {})

        def size(*names: str, default: int) -> int:
            name = next((name for name in names if config.get(name)), None)
            value = config[name] if name else default
            sizes = value if isinstance(value, list) else [value]  # some models give a size for each layer
            if not all(isinstance(number, int) and number > 0 for number in sizes):
                raise ValueError(f"{name} must be a positive whole number")
            return int(max(sizes))

        hidden = size("hidden_size", default=1024)
        heads = size("num_attention_heads", default=16)
        return cls(
            layers=size("num_hidden_layers", default=24),
            hidden=hidden,
            inner=size("moe_intermediate_size", "intermediate_size", default=4 * hidden),
            heads=heads,
            key_heads=size("num_key_value_heads", default=heads),
            head_size=size("head_dim", default=max(1, hidden // heads)),
            vocabulary=size("vocab_size", default=50_000),
            tied=bool(config.get("tie_word_embeddings", True)),
            model_type=model_type,
            experts=size("num_experts", "num_local_experts", default=1),
            fast_path=fast_path,
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.of(json.loads((folder / "config.json").read_bytes()))

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_size

    @property
    def head_weights(self) -> int:
        """The parameters of the output head."""
        return self.hidden * self.vocabulary

    @property
    def body_weights(self) -> int:
        """The parameters of the decoder layers' attention and MLPs."""
        attention = 2 * self.query_width + 2 * self.key_width
        return self.layers * self.hidden * (attention + 3 * self.inner * self.experts)

    @property
    def weights(self) -> int:
        return self.body_weights + self.head_weights * (1 if self.tied else 2)

    def adapter_weights(self, rank: int) -> int:
        """Count the weights of a LoRA on every linear layer but the output head."""
        attention = 4 * self.hidden + 2 * self.query_width + 2 * self.key_width
        mlp = 3 * (self.hidden + self.inner)
        return self.layers * rank * (attention + mlp)
