"""What a family's file declares."""

from collections.abc import Mapping
from dataclasses import dataclass

ATTENTION = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj")
MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")


@dataclass(frozen=True)
class LayerPaths:
    """The path to a model's list of decoder layers, as its files, transformers and vLLM each spell it."""

    files: str
    transformers: str
    vllm: str


TEXT_ONLY = LayerPaths("model.layers", "model.layers", "model.layers")
# A checkpoint with a vision tower holds its text model one level down.
WITH_VISION = LayerPaths(
    files="model.language_model.layers", transformers="model.language_model.layers", vllm="language_model.model.layers"
)
# The same, in the layout of transformers 4, which transformers 5 renames as it loads.
WITH_VISION_OLD_LAYOUT = LayerPaths(
    files="language_model.model.layers", transformers="model.language_model.layers", vllm="language_model.model.layers"
)


@dataclass(frozen=True)
class Family:
    """Models that are trained and served alike."""

    name: str
    # Each `model_type` that a `config.json` of the family may have, with where such a model keeps its layers.
    model_types: Mapping[str, LayerPaths]
    # The linear layers that a job trains, by their names within a decoder layer. A model may lack some of them.
    # None means every linear layer outside a mixture of experts.
    lora_layers: tuple[str, ...] | None
    # Whether `learner/fused.py` can run it. A feature of one model's configuration may still rule that out.
    fast_path: bool = False
