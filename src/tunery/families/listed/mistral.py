"""Mistral 7B, Nemo and Ministral 8B: Llama's architecture, in some models with a sliding window."""

from tunery.families.family import ATTENTION, MLP, TEXT_ONLY, Family
from tunery.families.formats.hermes import HERMES_PROMPTED
from tunery.families.formats.mistral import MISTRAL

FAMILY = Family(
    name="Mistral",
    model_types={"mistral": TEXT_ONLY, "ministral": TEXT_ONLY},
    lora_layers=(*ATTENTION, *MLP),
    chat_formats=(MISTRAL, HERMES_PROMPTED),
    fast_path=True,
)
