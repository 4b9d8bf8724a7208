"""Gemma 3. Five layers in six attend within a sliding window. From 4B up, a checkpoint holds a vision tower."""

from tunery.families.family import ATTENTION, MLP, TEXT_ONLY, WITH_VISION_OLD_LAYOUT, Family
from tunery.families.formats.hermes import HERMES_PROMPTED

FAMILY = Family(
    name="Gemma 3",
    model_types={"gemma3": WITH_VISION_OLD_LAYOUT, "gemma3_text": TEXT_ONLY},
    lora_layers=(*ATTENTION, *MLP),
    overflows_float16=True,
    norms=4,
    normalises_heads=True,
    chat_formats=(HERMES_PROMPTED,),
    config_defaults={
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
    },
)
