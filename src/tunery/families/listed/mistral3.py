"""Mistral 3: Mistral Small 3.x and Ministral 3, whose checkpoints hold a vision tower."""

from collections.abc import Mapping
from typing import Any

from tunery.families.family import ATTENTION, MLP, TEXT_ONLY, WITH_VISION_OLD_LAYOUT, Family
from tunery.families.formats.hermes import HERMES_PROMPTED
from tunery.families.formats.mistral import MISTRAL


def _query_scaling(config: Mapping[str, Any]) -> dict[str, Any]:
    """Restate the scaling of queries at far positions, which vLLM reads only in the form of Mistral's own files."""
    rope = config.get("rope_parameters") or {}
    if not (beta := rope.get("llama_4_scaling_beta")):
        return {}
    original_context = rope["original_max_position_embeddings"]
    return {"llama_4_scaling": {"beta": beta, "original_max_position_embeddings": original_context}}


FAMILY = Family(
    name="Mistral 3",
    model_types={"mistral3": WITH_VISION_OLD_LAYOUT, "ministral3": TEXT_ONLY},
    lora_layers=(*ATTENTION, *MLP),
    chat_formats=(MISTRAL, HERMES_PROMPTED),
    fast_path=True,
    config_defaults={"tie_word_embeddings": False},
    vllm_config_changes=_query_scaling,
)
