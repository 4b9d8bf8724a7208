"""Qwen3.5, dense or a mixture of experts.

Three layers in four have linear attention (a gated delta rule), which keeps a state of fixed size and no KV cache.
Of a mixture of experts, only the attention of both kinds is trained.
"""

from tunery.families.family import ATTENTION, MLP, TEXT_ONLY, WITH_VISION, Family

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
)
