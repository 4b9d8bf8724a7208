"""Finds a model's family, and translates the names of its layers between its files, transformers and vLLM.

Tunery names a layer as transformers does, in the class that the checkpoint was saved from. PEFT and vLLM both load an
adapter that is named so.
"""

import importlib
import json
import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from tunery.families import listed
from tunery.families.family import TEXT_ONLY, WITH_VISION, WITH_VISION_OLD_LAYOUT, Family, LayerPaths
from tunery.families.layers import TextConfig

# An adapter trained on the text model alone, or with another release of transformers, has another of these paths.
_KNOWN_PATHS = {TEXT_ONLY.files, WITH_VISION.files, WITH_VISION_OLD_LAYOUT.files}
# Files store routers and each expert as linear layers, but transformers holds them as plain tensors. It leaves out the
# layers for multi-token prediction.
_NOT_LOADED_AS_LINEAR = re.compile(r"\.experts\.|\.(gate|router)$|(^|\.)mtp\.")


@cache
def listed_families() -> list[Family]:
    """Return the `FAMILY` of each file in `listed/`."""
    names = (module.name for module in pkgutil.iter_modules(listed.__path__, f"{listed.__name__}."))
    return [importlib.import_module(name).FAMILY for name in names]


@dataclass(frozen=True)
class Architecture:
    """One model's place in its family. A model of no listed family has a family of its own, named after its type."""

    model_type: str
    family: Family

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """Read the contents of a `config.json`."""
        model_type = config.get("model_type", "")
        paths = WITH_VISION if config.get("text_config") else TEXT_ONLY
        unlisted = Family(model_type, {model_type: paths}, lora_layers=None)
        return cls(model_type, next((each for each in listed_families() if model_type in each.model_types), unlisted))

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.of(json.loads((folder / "config.json").read_bytes()))

    @property
    def is_listed(self) -> bool:
        return self.family in listed_families()

    @property
    def paths(self) -> LayerPaths:
        return self.family.model_types[self.model_type]

    @property
    def has_vision(self) -> bool:
        """Whether the checkpoint wraps its text model, as one with a vision or an audio tower does."""
        return self.paths != TEXT_ONLY

    def text_config(self, config: Mapping[str, Any]) -> TextConfig:
        """Return the text model's part of this model's `config.json`."""
        return TextConfig({**self.family.config_defaults, **config, **(config.get("text_config") or {})})

    def in_transformers(self, name: str) -> str | None:
        """Return transformers' name for something in the text model's decoder layers, however `name` spells it.

        Return None for anything else, such as the output head or a layer of the vision tower.
        """
        for path in _KNOWN_PATHS | {self.paths.files, self.paths.transformers, self.paths.vllm}:
            if name.startswith(f"{path}."):
                return self.paths.transformers + name.removeprefix(path)
        # Other architectures have other paths, such as `gpt_neox.layers`, which every program spells alike.
        return name if ".layers." in name and not (self.is_listed or self.has_vision) else None

    def loads_as_linear(self, layer: str, config: TextConfig) -> bool:
        """Return whether transformers makes a linear layer of the matrix that the model's files hold for `layer`."""
        index, _, within_layer = layer.partition(".layers.")[2].partition(".")
        if _NOT_LOADED_AS_LINEAR.search(layer) or not index.isdecimal() or int(index) >= config.layers:
            return False
        if self.is_listed and self.family.trains(within_layer):  # Gemma 4's files hold projections that it never uses
            return within_layer in self.family.describe_layer(config, int(index)).linear
        return True

    def takes_lora(self, layer: str) -> bool:
        """Return whether a job trains the linear layer with this name."""
        if not (name := self.in_transformers(layer)):
            return False
        return self.family.trains(name.partition(".layers.")[2].partition(".")[2])
