"""Qwen2.5: Llama's architecture, with biases on the queries, keys and values."""

from tunery.families.family import ATTENTION, MLP, TEXT_ONLY, Family
from tunery.families.formats.hermes import HERMES

FAMILY = Family(
    name="Qwen2.5",
    model_types={"qwen2": TEXT_ONLY},
    lora_layers=(*ATTENTION, *MLP),
    chat_formats=(HERMES,),
    fast_path=True,
)
