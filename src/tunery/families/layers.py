"""The sizes of one decoder layer, worked out from a model's configuration, for planning memory and estimating cost."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Shapes = dict[str, tuple[int, int]]  # each linear layer's outputs and inputs, by its name within the decoder layer
MAX_LAYERS = 1024


@dataclass(frozen=True)
class Layer:
    """What one decoder layer holds. Norms and biases are too small to count."""

    linear: Shapes
    cached: int  # the elements that each token adds to the KV cache
    state: int = 0  # the elements of recurrent state that each sequence holds, however long it is
    embedding: int = 0  # the weights of an embedding that belongs to this layer


@dataclass(frozen=True)
class TextConfig:
    """The part of a `config.json` that describes the text model. A missing size gets a default for a small model."""

    values: Mapping[str, Any]

    def size(self, *names: str, default: int = 0) -> int:
        """Return the first of these sizes that is given. Raise `ValueError` if it is not a positive whole number."""
        name = next((name for name in names if self.values.get(name)), None)
        if not name:
            return default
        value = self.values[name]
        sizes = value if isinstance(value, list) else [value]  # some models give a size for each layer
        if not all(isinstance(number, int) and number > 0 for number in sizes):
            raise ValueError(f"{name} must be a positive whole number")
        return int(max(sizes))

    def has_full_attention(self, index: int, interval: int) -> bool:
        """Return whether this layer attends to every token. Unless `layer_types` says, one in `interval` does."""
        types = self.values.get("layer_types")
        if isinstance(types, list) and index < len(types):
            return bool(types[index] == "full_attention")
        return (index + 1) % interval == 0

    @property
    def layers(self) -> int:
        layers = self.size("num_hidden_layers", default=24)
        if layers > MAX_LAYERS:
            raise ValueError(f"num_hidden_layers must be at most {MAX_LAYERS:,}")
        return layers

    @property
    def hidden(self) -> int:
        return self.size("hidden_size", default=1024)

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads", default=16)

    @property
    def key_heads(self) -> int:
        return self.size("num_key_value_heads", default=self.heads)

    @property
    def head_size(self) -> int:
        return self.size("head_dim", default=max(1, self.hidden // self.heads))

    @property
    def experts(self) -> int:
        """The experts in each layer, or 0 in a dense model."""
        return self.size("num_experts", "num_local_experts", "n_routed_experts")

    @property
    def inner(self) -> int:
        """The width of a dense MLP."""
        return self.size("intermediate_size", default=4 * self.hidden)


def attention(hidden: int, query_width: int, key_width: int) -> Shapes:
    return {
        "self_attn.q_proj": (query_width, hidden),
        "self_attn.k_proj": (key_width, hidden),
        "self_attn.v_proj": (key_width, hidden),
        "self_attn.o_proj": (hidden, query_width),
    }


def mlp(hidden: int, inner: int, name: str = "mlp") -> Shapes:
    widening = (inner, hidden)
    return {f"{name}.gate_proj": widening, f"{name}.up_proj": widening, f"{name}.down_proj": (hidden, inner)}


def llama_layer(config: TextConfig, index: int) -> Layer:
    """Describe a layer like Llama's. In a mixture of experts, a router and any shared expert replace the MLP."""
    hidden = config.hidden
    key_width = config.key_heads * config.head_size
    linear = attention(hidden, config.heads * config.head_size, key_width)
    if not config.experts:
        return Layer(linear | mlp(hidden, config.inner), 2 * key_width)
    shared_expert = mlp(hidden, config.size("shared_expert_intermediate_size"), "mlp.shared_expert")
    return Layer(linear | shared_expert | {"mlp.gate": (config.experts, hidden)}, 2 * key_width)
