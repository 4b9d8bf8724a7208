"""Gemma 4.

Its layers of full attention have larger heads than those with a sliding window. In the small models, the last layers
reuse earlier layers' keys and values, and each layer has an embedding of its own, which is not trained. In the mixture
of experts, the dense MLP beside the experts is trained, and the experts are not.
"""

from tunery.families.family import ATTENTION, MLP, TEXT_ONLY, WITH_VISION, Family
from tunery.families.formats.gemma4 import GEMMA4
from tunery.families.layers import Layer, TextConfig, attention, mlp


def _describe_layer(config: TextConfig, index: int) -> Layer:
    hidden = config.hidden
    full = config.has_full_attention(index, interval=6)
    values_are_keys = full and config.values.get("attention_k_eq_v")
    head_size = config.size("global_head_dim", default=512) if full else config.head_size
    key_heads = config.key_heads
    if values_are_keys:
        key_heads = config.size("num_global_key_value_heads", default=key_heads)
    reuses_cache = index >= config.layers - config.size("num_kv_shared_layers")
    inner = config.inner * (2 if reuses_cache and config.values.get("use_double_wide_mlp") else 1)
    linear = attention(hidden, config.heads * head_size, key_heads * head_size) | mlp(hidden, inner)
    if reuses_cache or values_are_keys:
        del linear["self_attn.v_proj"]
    if reuses_cache:
        del linear["self_attn.k_proj"]
    own_width = config.size("hidden_size_per_layer_input")
    linear |= {
        "per_layer_input_gate": (own_width, hidden),
        "per_layer_projection": (hidden, own_width),
        "router.proj": (config.experts, hidden),
    }
    embedding = own_width * (config.size("vocab_size_per_layer_input") + hidden)
    return Layer(linear, 0 if reuses_cache else 2 * key_heads * head_size, embedding=embedding)


FAMILY = Family(
    name="Gemma 4",
    model_types={
        "gemma4": WITH_VISION,
        "gemma4_text": TEXT_ONLY,
        "gemma4_unified": WITH_VISION,
        "gemma4_unified_text": TEXT_ONLY,
    },
    lora_layers=(*ATTENTION, *MLP),
    norms=5,
    normalises_heads=True,
    chat_formats=(GEMMA4,),
    describe_layer=_describe_layer,
    vllm_attention_backends={10: "TRITON_ATTN"},  # on Blackwell, FlashAttention has no kernel for heads of 512
    # In the larger models, a layer of full attention takes its values from the projection that makes its keys.
    vllm_copies={"self_attn.k_proj": "self_attn.v_proj"},
)
