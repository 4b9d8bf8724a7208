"""Gemma 4.

Its layers of full attention have larger heads than those with a sliding window. In the small models, the last layers
reuse earlier layers' keys and values, and each layer has an embedding of its own, which is not trained. In the mixture
of experts, the dense MLP beside the experts is trained, and the experts are not.
"""

from tunery.families.family import ATTENTION, MLP, TEXT_ONLY, WITH_VISION, Family

FAMILY = Family(
    name="Gemma 4",
    model_types={
        "gemma4": WITH_VISION,
        "gemma4_text": TEXT_ONLY,
        "gemma4_unified": WITH_VISION,
        "gemma4_unified_text": TEXT_ONLY,
    },
    lora_layers=(*ATTENTION, *MLP),
)
