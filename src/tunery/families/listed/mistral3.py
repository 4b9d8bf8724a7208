"""Mistral 3: Mistral Small 3.x and Ministral 3, whose checkpoints hold a vision tower."""

from tunery.families.family import ATTENTION, MLP, TEXT_ONLY, WITH_VISION_OLD_LAYOUT, Family
from tunery.families.formats.mistral import MISTRAL

FAMILY = Family(
    name="Mistral 3",
    model_types={"mistral3": WITH_VISION_OLD_LAYOUT, "ministral3": TEXT_ONLY},
    lora_layers=(*ATTENTION, *MLP),
    chat_formats=(MISTRAL,),
    fast_path=True,
)
