"""Linear layers that many adapters share: one product with the base weights, then each row's own LoRA.

PEFT builds an adapter into the model's modules, so loading, dropping or switching one touches every layer.
Here an adapter is a plain value, and a request that holds one keeps it even after it is unloaded.
"""

import itertools
import json
import platform
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import load

from tunery.schemas.models import ADAPTER_CONFIG, ADAPTER_WEIGHTS, tensor_names


@dataclass(frozen=True, eq=False)
class Lora:
    """For each layer's name: the matrix down to the rank, and the scaled matrix back up."""

    matrices: dict[str, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    # Unlike a name, it is never used again for other weights.
    serial: int = field(default_factory=itertools.count().__next__)


NO_ADAPTER = Lora()


class SharedLayers:
    """Takes over a network's linear layers. `spans` says which adapter each run of tokens gets."""

    def __init__(self, network: Any) -> None:
        self.spans: list[tuple[Lora, slice]] = []
        self._like = torch.empty(0, dtype=network.dtype, device=network.device)
        self._names = [name for name, module in network.named_modules() if type(module) is torch.nn.Linear]
        for name in self._names:
            network.set_submodule(name, _Linear(name, network.get_submodule(name), self))

    def read(self, folder: Path) -> Lora:
        matrices = read_matrices(folder, self._names)
        like = self._like
        return Lora(
            {name: (down.to(like, copy=True).T, up.to(like).T.contiguous()) for name, (down, up) in matrices.items()}
        )


def read_matrices(folder: Path, layers: Iterable[str]) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """A PEFT folder's matrices down to the rank and, scaled, back up.

    A tensor that matches no layer is an error, never silently the base model.
    """
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    # load_file leaks two objects for each tensor (safetensors 0.8), and an engine loads adapters without end.
    tensors = load((folder / ADAPTER_WEIGHTS).read_bytes())
    matrices = {}
    for name in layers:
        down, up = tensor_names(name)
        if down in tensors:
            matrices[name] = (tensors.pop(down).float(), tensors.pop(up).float() * config["lora_alpha"] / config["r"])
    if tensors or not matrices:
        raise ValueError(f"the adapter does not fit the model: {sorted(tensors)[:3]}")
    return matrices


def packed(weight: torch.Tensor) -> torch.Tensor:
    """A copy laid out for oneDNN, which is faster at few rows than the default, or elsewhere the weight itself."""
    packs = weight.is_cpu and weight.dtype == torch.float32 and platform.machine() == "x86_64"
    return cast(torch.Tensor, torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)) if packs else weight


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """With a packed weight it takes no gradient."""
    if weight.is_mkldnn:
        return cast(torch.Tensor, torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], ""))
    return torch.nn.functional.linear(inputs, weight, bias)


class _Linear(torch.nn.Module):
    def __init__(self, name: str, plain: torch.nn.Linear, shared: SharedLayers) -> None:
        super().__init__()
        self._weight = packed(plain.weight.detach())
        self._bias = None if plain.bias is None else plain.bias.detach()
        self._name = name
        self._shared = shared

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs = linear(inputs, self._weight, self._bias)
        if not self._shared.spans:
            return outputs
        flat_inputs, flat_outputs = inputs.flatten(0, -2), outputs.view(-1, outputs.shape[-1])
        for lora, tokens in self._shared.spans:
            if matrices := lora.matrices.get(self._name):
                flat_outputs[tokens].addmm_(torch.mm(flat_inputs[tokens], matrices[0]), matrices[1])
        return outputs
