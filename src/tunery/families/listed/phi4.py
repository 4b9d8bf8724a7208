"""Phi-4 and Phi-4-mini: Llama's architecture, with the projections that share an input stored as one layer."""

from tunery.families.family import TEXT_ONLY, Family
from tunery.families.formats.hermes import HERMES_PROMPTED
from tunery.families.formats.phi4_mini import PHI4_MINI
from tunery.families.layers import Layer, TextConfig


def _describe_layer(config: TextConfig, index: int) -> Layer:
    hidden = config.hidden
    query_width = config.heads * config.head_size
    keys_and_values = 2 * config.key_heads * config.head_size
    linear = {
        "self_attn.qkv_proj": (query_width + keys_and_values, hidden),
        "self_attn.o_proj": (hidden, query_width),
        "mlp.gate_up_proj": (2 * config.inner, hidden),
        "mlp.down_proj": (hidden, config.inner),
    }
    return Layer(linear, keys_and_values)


FAMILY = Family(
    name="Phi-4",
    model_types={"phi3": TEXT_ONLY},
    lora_layers=("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"),
    chat_formats=(PHI4_MINI, HERMES_PROMPTED),
    fast_path=True,
    describe_layer=_describe_layer,
)
