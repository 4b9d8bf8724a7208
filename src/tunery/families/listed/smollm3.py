"""SmolLM3: Llama's architecture, with no position encoding in every fourth layer."""

from tunery.families.family import ATTENTION, MLP, TEXT_ONLY, Family
from tunery.families.formats.hermes import HERMES_CALLS_SUPPLIED

FAMILY = Family(
    name="SmolLM3",
    model_types={"smollm3": TEXT_ONLY},
    lora_layers=(*ATTENTION, *MLP),
    chat_formats=(HERMES_CALLS_SUPPLIED,),
    fast_path=True,
)
