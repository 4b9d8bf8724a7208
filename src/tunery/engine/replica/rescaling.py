"""Adjusts adapters for serving weights whose channels were rescaled before they were quantised.

AWQ and SmoothQuant multiply each input channel of a linear layer by a factor, and divide whatever feeds that channel (a
norm, or the rows of another layer) by the same. The model's output is unchanged, but an adapter that was trained on the
original would get other inputs than it learned on. So its matrices are given the same factors as their layer's weights.

A checkpoint does not record the factors, so they are fitted by comparing its weights with the original's.

Tensor names end in their axes: O outputs, I inputs, G groups of inputs.
"""

from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tunery.families.architecture import Architecture
from tunery.families.family import is_expert
from tunery.schemas.models import ADAPTER_WEIGHTS
from tunery.weights import linear_modules, stored_tensors

# Each factor is fitted to this many weights, which brings the noise of 4-bit rounding down to about 1%.
STRIP = 256
FIT_ROUNDS = 4
MAX_ROUNDING = 0.01  # the share by which a change between 16-bit types can move a norm's weight
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where AWQ keeps each of eight outputs within their 32 bits


class Rescaling:
    """The factors by which each layer's outputs and inputs differ in `served` from those in `source`."""

    def __init__(self, source: Path, served: Path) -> None:
        self._architecture = Architecture.read(source)
        self.factors: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}  # empty if nothing was rescaled
        original = _Checkpoint(source)
        quantised = _Checkpoint(served)
        if all(_same(original.read(name), quantised.read(name)) for name in original.norms & quantised.norms):
            return
        for layer, shape in linear_modules(source).items():
            if not is_expert(layer):
                self.factors[layer] = _fit(original, quantised, layer, shape)

    def apply(self, adapter: Path) -> None:
        """Rewrite the weights of the adapter in this folder. Call it only once for each download."""
        if not self.factors:
            return
        tensors = load_file(adapter / ADAPTER_WEIGHTS)
        for name, tensor in tensors.items():
            layer, _, matrix = name.removeprefix("base_model.model.").rpartition(".lora_")
            if factors := self.factors.get(self._architecture.in_transformers(layer) or ""):
                outputs_O, inputs_I = factors
                tensors[name] = tensor * (inputs_I if matrix.startswith("A") else outputs_O[:, None])
        rescaled = adapter / "rescaled"  # the tensors that were read may still be mapped from the first file
        save_file(tensors, rescaled)
        rescaled.replace(adapter / ADAPTER_WEIGHTS)


class _Checkpoint:
    """The tensors of a checkpoint's decoder layers, by transformers' names for them."""

    def __init__(self, folder: Path) -> None:
        name_of = Architecture.read(folder).in_transformers
        self._tensors = {name: tensor for tensor in stored_tensors(folder).values() if (name := name_of(tensor.name))}
        self.norms = {name for name in self._tensors if name.endswith("norm.weight")}

    def read(self, name: str) -> torch.Tensor:
        values: torch.Tensor = self._tensors[name].read()
        return values

    def corner(self, layer: str, shape: tuple[int, int], rows: int, columns: int) -> torch.Tensor:
        """Return the first rows and columns of a linear layer's weights, dequantised. `shape` is the whole layer's."""
        outputs, inputs = shape

        def first(*names: str) -> torch.Tensor | None:
            return next((self.read(f"{layer}.{name}") for name in names if f"{layer}.{name}" in self._tensors), None)

        def spread(per_block: torch.Tensor) -> torch.Tensor:
            """Give each weight of the corner the value for its block, which may be a group, a row or the layer."""
            grid = per_block.float().reshape(len(per_block) if per_block.dim() else 1, -1)
            return grid[torch.arange(rows) * len(grid) // outputs][:, torch.arange(columns) * grid.shape[1] // inputs]

        zeros: torch.Tensor | int = 0
        if (packed := first("qweight")) is not None:
            scales = self.read(f"{layer}.scales").T
            if len(packed) == inputs:  # AWQ packs outputs together
                codes_OI = _unpack(packed[:columns, : -(-rows // 8)], 4, AWQ_ORDER).T
                zeros = spread(_unpack(self.read(f"{layer}.qzeros"), 4, AWQ_ORDER).T)
            else:  # GPTQ packs inputs together
                codes_OI = _unpack_signed(packed.T, inputs, rows, columns)
            return (codes_OI[:rows, :columns] - zeros) * spread(scales)
        if (packed := first("weight_packed")) is not None:  # compressed-tensors
            codes_OI = _unpack_signed(packed, inputs, rows, columns)
            if (packed_zeros := first("weight_zero_point")) is not None:
                zeros = spread(_unpack_signed(packed_zeros.T, outputs, packed_zeros.shape[1], outputs).T)
        else:
            codes_OI = self.read(f"{layer}.weight")[:rows, :columns].float()
        block_scales = first("weight_scale", "weight_scale_inv")
        return codes_OI if block_scales is None else (codes_OI - zeros) * spread(block_scales)


def _fit(
    original: _Checkpoint, quantised: _Checkpoint, layer: str, shape: tuple[int, int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a factor for each output and for each input, whose products best turn the original into the quantised."""
    outputs, inputs = shape
    rows = min(STRIP, outputs)
    columns = min(STRIP, inputs)
    top, scaled_top = (each.corner(layer, shape, rows, inputs) for each in (original, quantised))
    row_factors = torch.ones(rows)
    for _ in range(FIT_ROUNDS):
        inputs_I = _slopes(top * row_factors[:, None], scaled_top, dim=0)
        row_factors = _slopes(top * inputs_I, scaled_top, dim=1)
    left, scaled_left = (each.corner(layer, shape, outputs, columns) for each in (original, quantised))
    return _slopes(left * inputs_I[:columns], scaled_left, dim=1), inputs_I


def _slopes(before: torch.Tensor, after: torch.Tensor, dim: int) -> torch.Tensor:
    """Return the least-squares ratio of `after` to `before` along an axis, or 1 where `before` is all zeros."""
    return ((before * after).sum(dim) / before.square().sum(dim)).nan_to_num(1.0)


def _same(original: torch.Tensor, copied: torch.Tensor) -> bool:
    return torch.allclose(original.float(), copied.float(), rtol=MAX_ROUNDING, atol=1e-6)


def _unpack(packed: torch.Tensor, bits: int, order: Iterable[int]) -> torch.Tensor:
    """Split each 32-bit integer of the last axis into unsigned codes."""
    shifts = torch.tensor([bits * place for place in order], dtype=torch.int32)
    return (packed[..., None] >> shifts).bitwise_and(2**bits - 1).flatten(-2)


def _unpack_signed(packed: torch.Tensor, length: int, rows: int, columns: int) -> torch.Tensor:
    """Return a corner of a matrix whose rows each pack `length` codes in order, offset by half their range."""
    per_word = round(length / packed.shape[1])
    bits = 32 // per_word
    codes = _unpack(packed[:rows, : -(-columns // per_word)], bits, range(per_word))
    signed: torch.Tensor = codes[:, :columns] - 2 ** (bits - 1)
    return signed
