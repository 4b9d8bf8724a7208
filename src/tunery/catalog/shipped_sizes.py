"""Each shipped model's sizes, so that memory can be planned before the model is downloaded."""

from typing import Any

from tunery.memory.dimensions import Dimensions

_SIZE_NAMES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "tie_word_embeddings",
)
_QWEN3_5 = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16}
_GEMMA4 = {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144}


def _config(model_type: str, *sizes: int, **others: Any) -> dict[str, Any]:
    """Return part of a `config.json`. `sizes` are in the order of `_SIZE_NAMES`."""
    return {"model_type": model_type, **dict(zip(_SIZE_NAMES, sizes, strict=True)), **others}


# The sizes of each text model, by source.
CONFIGS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": _config("llama", 30, 576, 1536, 9, 3, 64, 49_152, True),
    "HuggingFaceTB/SmolLM2-360M-Instruct": _config("llama", 32, 960, 2560, 15, 5, 64, 49_152, True),
    "HuggingFaceTB/SmolLM3-3B": _config("smollm3", 36, 2048, 11_008, 16, 4, 128, 128_256, True),
    "Qwen/Qwen3-0.6B": _config("qwen3", 28, 1024, 3072, 16, 8, 128, 151_936, True),
    "Qwen/Qwen3-1.7B": _config("qwen3", 28, 2048, 6144, 16, 8, 128, 151_936, True),
    "Qwen/Qwen3-4B": _config("qwen3", 36, 2560, 9728, 32, 8, 128, 151_936, True),
    "Qwen/Qwen3-8B": _config("qwen3", 36, 4096, 12_288, 32, 8, 128, 151_936, False),
    "Qwen/Qwen3-32B": _config("qwen3", 64, 5120, 25_600, 64, 8, 128, 151_936, False),
    "Qwen/Qwen3-30B-A3B": _config(
        "qwen3_moe",
        *(48, 2048, 6144, 32, 4, 128, 151_936, False),
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
    ),
    "Qwen/Qwen3.5-2B": _config(
        "qwen3_5_text", 24, 2048, 6144, 8, 2, 256, 248_320, True, linear_num_value_heads=16, **_QWEN3_5
    ),
    "Qwen/Qwen3.5-9B": _config(
        "qwen3_5_text", 32, 4096, 12_288, 16, 4, 256, 248_320, False, linear_num_value_heads=32, **_QWEN3_5
    ),
    "meta-llama/Llama-3.2-3B-Instruct": _config("llama", 28, 3072, 8192, 24, 8, 128, 128_256, True),
    "meta-llama/Llama-3.1-8B-Instruct": _config("llama", 32, 4096, 14_336, 32, 8, 128, 128_256, False),
    "google/gemma-4-E2B-it": _config(
        "gemma4_text",
        *(35, 1536, 6144, 8, 1, 256, 262_144, True),
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
        **_GEMMA4,
    ),
    "google/gemma-4-E4B-it": _config(
        "gemma4_text", 42, 2560, 10_240, 8, 2, 256, 262_144, True, num_kv_shared_layers=18, **_GEMMA4
    ),
    "mistralai/Ministral-3-3B-Instruct-2512-BF16": _config("ministral3", 26, 3072, 9216, 32, 8, 128, 131_072, True),
    "mistralai/Ministral-3-8B-Instruct-2512-BF16": _config("ministral3", 34, 4096, 14_336, 32, 8, 128, 131_072, False),
    "microsoft/Phi-4-mini-instruct": _config("phi3", 32, 3072, 8192, 24, 8, 128, 200_064, True),
    "microsoft/phi-4": _config("phi3", 40, 5120, 17_920, 40, 10, 128, 100_352, False),
    "openai/gpt-oss-20b": _config(
        "gpt_oss", 24, 2880, 2880, 64, 8, 64, 201_088, False, num_local_experts=32, num_experts_per_tok=4
    ),
}
DIMENSIONS = {source: Dimensions.of(config) for source, config in CONFIGS.items()}
