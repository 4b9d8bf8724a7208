"""Random models with a real model's proportions, at a smaller width and with few layers.

The MLPs, the attention and the vocabulary shrink with the width. Sliding windows and the numbers of experts stay as
they are, and so does the order of the kinds of layer.
"""

from dataclasses import dataclass, field

from tests.support import families

HEAD_SIZE = 64
SLIDING = "sliding_attention"
FULL = "full_attention"


@dataclass(frozen=True)
class Shape:
    """The sizes of the real model that a row of `families.ROWS` is like."""

    hidden: int
    inner: int
    query_width: int
    key_width: int
    vocabulary: int
    widths: dict = field(default_factory=dict)  # other sizes that shrink with the width
    fixed: dict = field(default_factory=dict)


QWEN3_5 = {
    "layer_types": ["linear_attention"] * 3 + [FULL],
    "linear_key_head_dim": HEAD_SIZE,
    "linear_value_head_dim": HEAD_SIZE,
    "rope_parameters": families.QWEN3_5_TEXT["rope_parameters"] | {"mrope_section": [3, 3, 2]},
}
GEMMA = {"layer_types": [SLIDING] * 3 + [FULL], "global_head_dim": 2 * HEAD_SIZE}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 24, "long_factor": [1.15**at for at in range(24)]}

SHAPES = {
    "qwen2.5": Shape(3584, 18_944, 3584, 512, 152_064),
    "qwen3": Shape(4096, 12_288, 4096, 1024, 151_936),
    "qwen3-moe": Shape(
        2048, 6144, 4096, 512, 151_936, {"moe_intermediate_size": 768}, {"num_experts": 128, "num_experts_per_tok": 8}
    ),
    "qwen3.5": Shape(4096, 12_288, 4096, 1024, 248_320, fixed=QWEN3_5),
    "qwen3.5-moe": Shape(
        *(2048, 512, 4096, 512, 248_320),
        widths={"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
        fixed=QWEN3_5 | {"num_experts": 256, "num_experts_per_tok": 8},
    ),
    "llama3": Shape(4096, 14_336, 4096, 1024, 128_256),
    "gemma3-text": Shape(1152, 6912, 1024, 256, 262_144, fixed=GEMMA | {"sliding_window": 512}),
    "gemma3": Shape(2560, 10_240, 2048, 1024, 262_208, fixed=GEMMA | {"sliding_window": 1024}),
    "gemma4": Shape(
        *(2560, 10_240, 2048, 512, 262_144),
        widths={"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144},
        fixed=GEMMA | {"layer_types": [SLIDING, FULL] * 2, "sliding_window": 512, "use_double_wide_mlp": False},
    ),
    "gemma4-moe": Shape(
        *(2816, 2112, 4096, 2048, 262_144),
        widths={"moe_intermediate_size": 704},
        fixed=GEMMA | {"sliding_window": 1024, "num_experts": 128, "top_k_experts": 8},
    ),
    "mistral": Shape(4096, 14_336, 4096, 1024, 32_768),
    "mistral3": Shape(4096, 14_336, 4096, 1024, 131_072),
    "phi4": Shape(5120, 17_920, 5120, 1280, 100_352),
    "phi4-mini": Shape(3072, 8192, 3072, 1024, 200_064, fixed={"rope_scaling": LONGROPE}),
    "smollm3": Shape(2048, 11_008, 2048, 512, 128_256, fixed={"no_rope_layers": [1, 1, 1, 0]}),
    "gpt-oss": Shape(
        *(2880, 2880, 4096, 512, 201_088),
        fixed={
            "layer_types": [SLIDING, FULL] * 2,
            "sliding_window": 128,
            "num_local_experts": 32,
            "num_experts_per_tok": 4,
        },
    ),
}


def write(folder, name, width):
    """Write a model of four layers that is `width` wide, and return its catalog entry."""
    shape = SHAPES[name]
    scale = width / shape.hidden
    widths = {"intermediate_size": shape.inner, "vocab_size": shape.vocabulary} | shape.widths
    sizes = {key: 16 * max(1, round(size * scale / 16)) for key, size in widths.items()}
    heads = _nearest_divisor(width, shape.query_width * scale / HEAD_SIZE)
    if "linear_key_head_dim" in shape.fixed:  # Qwen3.5's keys are 2,048 wide there, and its values twice that
        linear_heads = max(1, round(2048 * scale / HEAD_SIZE))
        sizes |= {"linear_num_key_heads": linear_heads, "linear_num_value_heads": 2 * linear_heads}
    folder.mkdir(exist_ok=True)
    return families.build(
        folder,
        name,
        num_hidden_layers=4,
        hidden_size=width,
        head_dim=HEAD_SIZE,
        num_attention_heads=heads,
        num_key_value_heads=_nearest_divisor(heads, shape.key_width * scale / HEAD_SIZE),
        initializer_range=width**-0.5,
        **sizes | shape.fixed,
    )


def _nearest_divisor(number, ideal):
    return min((count for count in range(1, number + 1) if number % count == 0), key=lambda count: abs(count - ideal))
