"""Applies LoRA adapters to a base model that many adapters share.

PEFT builds an adapter into the model's modules, so loading, dropping or switching one touches every layer.
Here an adapter is a plain value, and a request that holds one keeps it even after it is unloaded.
"""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from tunery.schemas.models import ADAPTER_CONFIG, ADAPTER_WEIGHTS

# For each module's name: the matrix down to the rank, and the scaled matrix back up.
Lora = Mapping[str, tuple[torch.Tensor, torch.Tensor]]
NO_ADAPTER: Lora = {}


class LoraSwitch:
    """Adds `active`'s update to the output of each linear layer."""

    def __init__(self, network: Any) -> None:
        self.active = NO_ADAPTER
        self._layers = {n: m for n, m in network.named_modules() if isinstance(m, torch.nn.Linear)}
        for name, layer in self._layers.items():
            layer.register_forward_hook(partial(self._add_update, name))

    def read(self, folder: Path) -> Lora:
        """Read a PEFT folder. A tensor that matches no layer is an error, never silently the base model."""
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        tensors = load_file(folder / ADAPTER_WEIGHTS)
        lora = {}
        for name, layer in self._layers.items():
            key = f"base_model.model.{name}.lora_{{}}.weight"
            if key.format("A") in tensors:
                down, up = tensors.pop(key.format("A")), tensors.pop(key.format("B"))
                scaled = up.float() * config["lora_alpha"] / config["r"]
                lora[name] = (down.to(layer.weight, copy=True).T, scaled.to(layer.weight).T)
        if tensors or not lora:
            raise ValueError(f"the adapter does not fit the model: {sorted(tensors)[:3]}")
        return lora

    def _add_update(self, name: str, _: object, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        if matrices := self.active.get(name):
            output += inputs[0] @ matrices[0] @ matrices[1]
