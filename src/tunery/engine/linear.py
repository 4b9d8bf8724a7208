"""Linear layers that apply a different LoRA adapter to each sequence of a batch, over one copy of the base weights.

PEFT builds an adapter into the model's modules, so loading, dropping or switching an adapter touches every layer. Here
an adapter is a plain value, and a running request keeps its adapter even after the adapter is unloaded.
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

from tunery.engine.faults import adapter_mismatch
from tunery.families.spellings import respelled
from tunery.schemas.models import ADAPTER_CONFIG, ADAPTER_WEIGHTS, tensor_names


@dataclass(frozen=True, eq=False)
class Lora:
    """A LoRA adapter. `matrices` maps a layer's name to its A matrix (down to the rank) and its scaled B (back up)."""

    matrices: dict[str, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    # Identifies these weights in this process. Unlike a name, a serial number is never reused.
    serial: int = field(default_factory=itertools.count().__next__)


NO_ADAPTER = Lora()


class SharedLayers:
    """Replaces a network's linear layers with layers that can apply many adapters in one forward pass.

    Before each pass, call `apply` to say which adapter each of its tokens gets.
    """

    def __init__(self, network: Any) -> None:
        self.spans: list[tuple[Lora, slice]] = []
        self._like = torch.empty(0, dtype=network.dtype, device=network.device)  # carries the dtype and device
        self._names = [name for name, module in network.named_modules() if type(module) is torch.nn.Linear]
        for name in self._names:
            network.set_submodule(name, _Linear(name, network.get_submodule(name), self))

    def apply(self, sequences: Iterable[tuple[Lora, int]]) -> None:
        """Take the adapter and the number of tokens of each sequence, in the order in which they lie in the input."""
        self.spans = []
        start = 0
        for lora, neighbours in itertools.groupby(sequences, lambda sequence: sequence[0]):
            stop = start + sum(count for _, count in neighbours)
            if lora is not NO_ADAPTER:
                self.spans.append((lora, slice(start, stop)))
            start = stop

    def read(self, folder: Path) -> Lora:
        """Load the adapter in a PEFT folder, in the network's precision and on its device."""
        matrices = read_matrices(folder, self._names)
        for name, (down, up) in matrices.items():
            matrices[name] = (down.to(self._like, copy=True).T, up.to(self._like).T.contiguous())
        return Lora(matrices)


def read_matrices(folder: Path, layers: Iterable[str]) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Return each layer's A matrix and scaled B matrix from a PEFT folder, in float32.

    A tensor that matches no layer is an error, because ignoring it would silently give the base model's answers.
    """
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    layers = list(layers)
    # load_file leaks two objects for each tensor (safetensors 0.8), and an engine loads adapters without end.
    tensors = respelled(load((folder / ADAPTER_WEIGHTS).read_bytes()), layers)
    matrices = {}
    for name in layers:
        down, up = tensor_names(name)
        if down in tensors:
            matrices[name] = (tensors.pop(down).float(), tensors.pop(up).float() * config["lora_alpha"] / config["r"])
    if tensors or not matrices:
        raise adapter_mismatch(list(tensors))
    return matrices


def packed(weight: torch.Tensor) -> torch.Tensor:
    """Return a copy of the weight in oneDNN's layout, which is faster for small batches.

    Only float32 on an x86 CPU can be packed. Any other weight is returned as it is.
    """
    can_pack = weight.is_cpu and weight.dtype == torch.float32 and platform.machine() == "x86_64"
    return cast(torch.Tensor, torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)) if can_pack else weight


def linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Apply a linear layer whose weight may be packed. No gradient flows through a packed weight."""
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
        flat_inputs = inputs.flatten(0, -2)
        flat_outputs = outputs.view(-1, outputs.shape[-1])
        for lora, tokens in self._shared.spans:
            if matrices := lora.matrices.get(self._name):
                flat_outputs[tokens].addmm_(torch.mm(flat_inputs[tokens], matrices[0]), matrices[1])
        return outputs
