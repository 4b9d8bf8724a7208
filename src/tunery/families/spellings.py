"""Matches the names of an adapter's tensors to a model's layers, whichever program saved the adapter.

The path to the decoder layers depends on the class that the model was loaded in, and on the release of transformers.
Within a decoder layer, every program uses the same names.
"""

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from tunery.schemas.base import InvalidInputError
from tunery.schemas.models import tensor_names

T = TypeVar("T")

# A state dict that was saved without `save_pretrained` still has the adapter's name, "default", in its keys.
_MATRIX = re.compile(r"(?:base_model\.model\.)?(?P<layer>.+)\.lora_(?P<matrix>[AB])(?:\.default)?\.weight")
_DECODER_PATH = re.compile(r"^(?:(?:model|language_model)\.)*layers\.")
# The towers for images and sound, their projections, and the layers that only draft tokens for speculative decoding.
BESIDE_TEXT = re.compile(
    r"(?:^|\.)(?:vision_tower|vision_model|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio|mtp)\."
)


def saved_layer(tensor: str) -> str:
    """Return the layer that a LoRA matrix belongs to, as the matrix's name spells it. Any other name is unchanged."""
    match = _MATRIX.fullmatch(tensor)
    return match["layer"] if match else tensor


def place_of(layer: str) -> str:
    """Return the part of a layer's name that all its spellings share, such as `layers.3.mlp.up_proj`."""
    return _DECODER_PATH.sub("layers.", layer)


def respelled(tensors: Mapping[str, T], layers: Iterable[str]) -> dict[str, T]:
    """Return an adapter's tensors under the names that PEFT gives them on a model with these layers.

    Tensors that cannot affect text are left out. Any other tensor that matches no layer keeps its name.
    """
    by_place = {place_of(layer): layer for layer in layers}
    renamed: dict[str, T] = {}
    for saved_name, tensor in tensors.items():
        if BESIDE_TEXT.search(saved_name):
            continue
        name = saved_name
        match = _MATRIX.fullmatch(saved_name)
        if match and (layer := by_place.get(place_of(match["layer"]))):
            down, up = tensor_names(layer)
            name = down if match["matrix"] == "A" else up
        if name in renamed:
            raise InvalidInputError(f"The adapter holds {name!r:.200} twice, under different names.")
        renamed[name] = tensor
    return renamed
