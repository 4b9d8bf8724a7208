"""Configurations at the sizes of real models, with no weights, for the trial that runs when a model is added."""

import json

from tests.support import families


def sizes(vocabulary, hidden, inner, layers, heads, key_heads, head_size=None, **others):
    """Name the sizes as config.json does. A model whose file gives no `head_dim` gets none here."""
    named = {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "max_position_embeddings": 32_768,
    }
    return named | ({"head_dim": head_size} if head_size else {}) | others


def every(period, usual, layers):
    """Return `layer_types` in which each `period`-th layer has full attention."""
    return [usual if (at + 1) % period else "full_attention" for at in range(layers)]


QWEN3_5 = {
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "rope_parameters": families.QWEN3_5_TEXT["rope_parameters"] | {"mrope_section": [11, 11, 10]},
}
GEMMA3 = {"layer_types": None, "query_pre_attn_scalar": 256}
GEMMA4 = {"global_head_dim": 512, "vocab_size_per_layer_input": 262_144}
# What differs in each row of `families.ROWS` from the tiny model's text configuration, for the model that it is like.
LISTED = {
    "qwen2.5": sizes(152_064, 3584, 18_944, 28, 28, 4, sliding_window=131_072, max_window_layers=28),
    "qwen3": sizes(151_936, 4096, 12_288, 36, 32, 8, 128),
    "qwen3-moe": sizes(
        151_936, 2048, 6144, 48, 32, 4, 128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768
    ),
    "qwen3.5": sizes(248_320, 4096, 12_288, 32, 16, 4, 256, layer_types=every(4, "linear_attention", 32), **QWEN3_5),
    "qwen3.5-moe": sizes(248_320, 2048, 512, 40, 16, 2, 256, layer_types=every(4, "linear_attention", 40), **QWEN3_5)
    | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512},
    "llama3": sizes(128_256, 4096, 14_336, 32, 32, 8),
    "gemma3-text": sizes(262_144, 1152, 6912, 26, 4, 1, 256, sliding_window=512, **GEMMA3),
    "gemma3": sizes(262_208, 2560, 10_240, 34, 8, 4, 256, sliding_window=1024, **GEMMA3),
    "gemma4": sizes(262_144, 2560, 10_240, 42, 8, 2, 256, layer_types=every(6, "sliding_attention", 42), **GEMMA4)
    | {"sliding_window": 512, "num_kv_shared_layers": 18, "hidden_size_per_layer_input": 256},
    "gemma4-moe": sizes(262_144, 2816, 2112, 30, 16, 8, 256, layer_types=every(6, "sliding_attention", 30), **GEMMA4)
    | {"sliding_window": 1024, "num_global_key_value_heads": 2, "use_bidirectional_attention": "vision"}
    | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "mistral": sizes(32_768, 4096, 14_336, 32, 32, 8),
    "mistral3": sizes(131_072, 4096, 14_336, 34, 32, 8, 128),
    "phi4": sizes(100_352, 5120, 17_920, 40, 40, 10, original_max_position_embeddings=32_768),
    "phi4-mini": sizes(200_064, 3072, 8192, 32, 24, 8)
    | {"rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [1.08**n for n in range(48)]}},
    "smollm3": sizes(128_256, 2048, 11_008, 36, 16, 4, no_rope_layers=[1, 1, 1, 0] * 9),
    "gpt-oss": sizes(201_088, 2880, 2880, 24, 64, 8, 64, layer_types=every(2, "sliding_attention", 24))
    | {"sliding_window": 128, "num_local_experts": 32, "num_experts_per_tok": 4}
    | {"quantization_config": {"quant_method": "mxfp4"}},
}


def write_listed(folder, name):
    """Write a row's configuration at its real size, and its tokenizer. Its towers have transformers' default sizes."""
    row = families.ROWS[name]
    text = row.text | families.write_tokenizer(folder, row) | LISTED[name] | {"dtype": "bfloat16"}
    config = text
    if row.wrapper:
        tower = {key: value for key, value in row.wrapper["vision_config"].items() if key == "model_type"}
        config = row.wrapper | {"text_config": text, "vision_config": tower | {"dtype": "bfloat16"}}
        if name == "gemma4":
            config["audio_config"] = {"model_type": "gemma4_audio"}
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [row.network_class]}))
    return folder


def write_default(folder, model_type, **changes):
    """Write transformers' default configuration of any type, which is a real model's, and a tokenizer."""
    token_ids = families.write_tokenizer(folder, families.ROWS["qwen2.5"])
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | token_ids | changes))
    return folder
