"""SmolLM3: Llama's architecture, with no position encoding in every fourth layer."""

from tunery.families.family import ATTENTION, MLP, TEXT_ONLY, Family

FAMILY = Family(
    name="SmolLM3",
    model_types={"smollm3": TEXT_ONLY},
    lora_layers=(*ATTENTION, *MLP),
    fast_path=True,
)
