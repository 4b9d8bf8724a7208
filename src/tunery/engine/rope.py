"""Makes a model's position encoding independent of how long the sequences in a forward pass are.

transformers chooses between longrope's two sets of factors by the longest sequence in each pass. One request would then
alter another's answer, and a KV cache would go stale as its sequence grew. vLLM chooses once, by the context that it
serves, and so does Tunery.
"""

from typing import Any


def fix_rope_factors(config: Any, context_length: int) -> None:
    """Change a transformers configuration, so that every position gets the factors that suit `context_length`."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        is_long = context_length > rope["original_max_position_embeddings"]
        rope["short_factor"] = rope["long_factor"] = rope["long_factor" if is_long else "short_factor"]
