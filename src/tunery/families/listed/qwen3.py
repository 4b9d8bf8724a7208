"""Qwen3: Llama's architecture, with each query and key normalised."""

from tunery.families.family import ATTENTION, MLP, TEXT_ONLY, Family

FAMILY = Family(
    name="Qwen3",
    model_types={"qwen3": TEXT_ONLY},
    lora_layers=(*ATTENTION, *MLP),
    fast_path=True,
)
