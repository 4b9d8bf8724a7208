"""Qwen3.5, dense or a mixture of experts.

Three layers in four have linear attention (a gated delta rule), which keeps a state of fixed size and no KV cache.
Of a mixture of experts, only the attention of both kinds is trained.
"""

from tunery.families.family import ATTENTION, MLP, TEXT_ONLY, WITH_VISION, Family
from tunery.families.formats.qwen_xml import QWEN_XML
from tunery.families.layers import Layer, TextConfig, llama_layer


def _describe_layer(config: TextConfig, index: int) -> Layer:
    hidden = config.hidden
    layer = llama_layer(config, index)
    if config.has_full_attention(index, config.size("full_attention_interval", default=4)):
        queries_and_gates = (2 * config.heads * config.head_size, hidden)
        return Layer(layer.linear | {"self_attn.q_proj": queries_and_gates}, layer.cached)
    key_size = config.size("linear_key_head_dim")
    value_heads = config.size("linear_num_value_heads")
    value_width = value_heads * config.size("linear_value_head_dim")
    convolved = 2 * config.size("linear_num_key_heads") * key_size + value_width
    linear = {name: shape for name, shape in layer.linear.items() if name not in ATTENTION} | {
        "linear_attn.in_proj_qkv": (convolved, hidden),
        "linear_attn.in_proj_z": (value_width, hidden),
        "linear_attn.in_proj_a": (value_heads, hidden),
        "linear_attn.in_proj_b": (value_heads, hidden),
        "linear_attn.out_proj": (hidden, value_width),
    }
    state = key_size * value_width + convolved * config.size("linear_conv_kernel_dim", default=4)
    return Layer(linear, cached=0, state=state)


FAMILY = Family(
    name="Qwen3.5",
    model_types={
        "qwen3_5": WITH_VISION,
        "qwen3_5_text": TEXT_ONLY,
        "qwen3_5_moe": WITH_VISION,
        "qwen3_5_moe_text": TEXT_ONLY,
    },
    # `in_proj_a` and `in_proj_b` are left out. They are small gates, with one output for each head.
    lora_layers=(*ATTENTION, "linear_attn.in_proj_qkv", "linear_attn.in_proj_z", "linear_attn.out_proj", *MLP),
    normalises_heads=True,
    chat_formats=(QWEN_XML,),
    describe_layer=_describe_layer,
)
