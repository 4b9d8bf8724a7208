"""Qwen3 MoE: Qwen3 with a mixture of experts in place of each MLP. The experts and their router are not trained."""

from tunery.families.family import ATTENTION, TEXT_ONLY, Family
from tunery.families.formats.hermes import HERMES
from tunery.families.formats.qwen_xml import QWEN_XML

FAMILY = Family(
    name="Qwen3 MoE",
    model_types={"qwen3_moe": TEXT_ONLY},
    lora_layers=ATTENTION,
    normalises_heads=True,
    chat_formats=(HERMES, QWEN_XML),
)
