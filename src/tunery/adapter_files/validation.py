"""Checks an adapter's files against its base model before anything is registered or any engine sees them.

An engine given tensors that match no layer may load them and serve the base model, with no error.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO

import numpy

from tunery.adapter_files.configs import EXPERTS_ADVICE, AdapterConfig, SavedConfig, read_config
from tunery.adapter_files.tensor_files import Tensor, list_tensors
from tunery.families.spellings import respelled, saved_layer
from tunery.schemas.base import InvalidInputError
from tunery.schemas.models import ADAPTER_CONFIG, ADAPTER_WEIGHTS, tensor_names

__all__ = ["AdapterConfig", "SavedAdapter", "SavedLayer", "check_adapter", "read_adapter"]

Modules = Mapping[str, tuple[int, int]]  # the shape, as (outputs, inputs), of each of a base model's linear layers
EXPERT_OR_ROUTER = re.compile(r"\.(experts|mlp\.gate|mlp\.router|block_sparse_moe\.gate)(\.|$)")


@dataclass(frozen=True)
class SavedLayer:
    """One layer's part of an adapter, which adds `scale * up @ down` to the layer's weight."""

    down: Tensor
    up: Tensor
    rank: int
    scale: float


@dataclass(frozen=True)
class SavedAdapter:
    """An adapter whose tensors have the names and shapes that the base model needs."""

    config: SavedConfig
    layers: dict[str, SavedLayer]  # by the base model's names
    unused_tensors: int  # how many cannot affect text

    @property
    def rank(self) -> int:
        return max(layer.rank for layer in self.layers.values())

    def require_finite(self) -> None:
        """Read every tensor, and raise if one holds NaN or infinity. Limit the rank first, since it sets their size."""
        tensors = [tensor for layer in self.layers.values() for tensor in (layer.down, layer.up)]
        for tensor in sorted(tensors, key=lambda tensor: tensor.start):  # seeking is slow on S3
            if not numpy.isfinite(tensor.read()).all():
                raise InvalidInputError(f"The adapter's tensor {tensor.name!r} holds NaN or infinity.")


def check_adapter(files: Mapping[str, IO[bytes]], modules: Modules) -> AdapterConfig:
    """Return a plain LoRA's config, or raise InvalidInputError if its files are damaged or do not fit the model."""
    config = read_config(files[ADAPTER_CONFIG], AdapterConfig)
    _match_weights(config, files[ADAPTER_WEIGHTS], modules).require_finite()
    return config


def read_adapter(files: Mapping[str, IO[bytes]], modules: Modules) -> SavedAdapter:
    """Check the config and the tensors' shapes of an adapter that may have to be converted to a plain LoRA."""
    return _match_weights(read_config(files[ADAPTER_CONFIG], SavedConfig), files[ADAPTER_WEIGHTS], modules)


def _match_weights(config: SavedConfig, file: IO[bytes], modules: Modules) -> SavedAdapter:
    saved = list_tensors(file)
    tensors = respelled(saved, modules)
    if not tensors:
        raise InvalidInputError(
            "The adapter changes only layers that text does not pass through, such as a vision tower."
        )
    if unmatched := tensors.keys() - {name for layer in modules for name in tensor_names(layer)}:
        raise InvalidInputError(_why_unmatched(min(unmatched), modules))
    spellings = {saved_layer(name): saved_layer(tensor.name) for name, tensor in tensors.items()}
    names = [list(dict.fromkeys([spelling, layer])) for layer, spelling in spellings.items()]
    layers = {}
    for layer, (rank, scale) in zip(spellings, config.ranks_and_scales(names), strict=True):
        _require_targeted(config, layer, spellings[layer])
        outputs, inputs = modules[layer]
        down, up = tensor_names(layer)
        for name, shape in [(down, (rank, inputs)), (up, (outputs, rank))]:
            if name not in tensors or tensors[name].shape != shape:
                raise InvalidInputError(f"The adapter needs a tensor {name!r} of shape {shape}.")
        layers[layer] = SavedLayer(tensors[down], tensors[up], rank, scale)
    return SavedAdapter(config, layers, len(saved) - len(tensors))


def _require_targeted(config: SavedConfig, layer: str, spelling: str) -> None:
    """Refuse tensors that PEFT would not load. A string of targets is a regular expression, and is not run."""
    if isinstance(config.target_modules, list):
        parts = [name.split(".") for name in (layer, spelling)]
        endings = {".".join(name[start:]) for name in parts for start in range(len(name))}
        if endings.isdisjoint(config.target_modules):
            raise InvalidInputError(f"The adapter has tensors for {spelling:.200}, which its target_modules leave out.")


def _why_unmatched(tensor: str, modules: Modules) -> str:
    example = tensor_names(min(modules, default=""))[0]
    advice = "An adapter may change only the linear layers inside the decoder layers."
    return (
        f"The adapter's tensor {tensor!r:.200} matches no layer of the base model, whose names are like {example!r}. "
        f"{EXPERTS_ADVICE if EXPERT_OR_ROUTER.search(tensor) else advice}"
    )
