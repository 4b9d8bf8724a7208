"""Chooses between the two sets of factors of longrope, the position encoding of Phi-4-mini and its relatives.

transformers chooses by the longest sequence in each forward pass. One request would then alter another's answer, and a
KV cache would go stale as its sequence grew. vLLM chooses once, by the context that it serves, and Tunery chooses by
the catalog entry's context. Within the short factors' context, all three agree.

Each function takes the text model's part of a configuration.
"""

from collections.abc import Mapping
from typing import Any


def short_context(config: Mapping[str, Any]) -> int:
    """Return the longest context that gets the short factors, or 0 if the model has no longrope."""
    rope = _long_rope(config)
    name = "original_max_position_embeddings"
    tokens = rope and (config.get(name) or rope.get(name))
    return tokens if isinstance(tokens, int) else 0


def fix_factors(config: Mapping[str, Any], context_length: int) -> None:
    """If the context needs the long factors, change the configuration so that short sequences get them too."""
    if 0 < short_context(config) < context_length:
        rope = _long_rope(config)
        rope["short_factor"] = rope["long_factor"]


def _long_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    return rope if isinstance(rope, dict) and "long_factor" in rope else {}
