"""Llama 3.x, and the many models that share its architecture, such as SmolLM2."""

from tunery.families.family import ATTENTION, MLP, TEXT_ONLY, Family
from tunery.families.formats.llama3 import LLAMA3

FAMILY = Family(
    name="Llama 3.x",
    model_types={"llama": TEXT_ONLY},
    lora_layers=(*ATTENTION, *MLP),
    chat_formats=(LLAMA3,),
    fast_path=True,
)
