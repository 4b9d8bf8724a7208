"""Phi-4 and Phi-4-mini: Llama's architecture, with the projections that share an input stored as one layer."""

from tunery.families.family import TEXT_ONLY, Family

FAMILY = Family(
    name="Phi-4",
    model_types={"phi3": TEXT_ONLY},
    lora_layers=("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"),
)
