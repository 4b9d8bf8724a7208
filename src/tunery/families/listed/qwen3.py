"""Qwen3: Llama's architecture, with each query and key normalised."""

from tunery.families.family import ATTENTION, MLP, TEXT_ONLY, Family
from tunery.families.formats.hermes import HERMES

FAMILY = Family(
    name="Qwen3",
    model_types={"qwen3": TEXT_ONLY},
    lora_layers=(*ATTENTION, *MLP),
    normalises_heads=True,
    chat_formats=(HERMES,),
    fast_path=True,
)
