"""Llama 3.x, and the many models that share its architecture, such as SmolLM2."""

from tunery.families.family import ATTENTION, MLP, TEXT_ONLY, Family

FAMILY = Family(
    name="Llama 3.x",
    model_types={"llama": TEXT_ONLY},
    lora_layers=(*ATTENTION, *MLP),
    fast_path=True,
)
