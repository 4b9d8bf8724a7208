"""Rewrites an adapter as a plain LoRA that changes the model in the same way.

A plain LoRA has one rank and one alpha. Each layer is padded to the highest rank, and whatever its own scale differs by
is multiplied into its B matrix. A tensor that changes is written in float32, and any other is copied.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import IO

import numpy

from tunery.adapter_files.configs import MAX_ALPHA, is_plain
from tunery.adapter_files.tensor_files import WIDTHS, Dtype, Tensor, header_for, size_of
from tunery.adapter_files.validation import SavedAdapter
from tunery.schemas.base import InvalidInputError
from tunery.schemas.models import tensor_names


@dataclass(frozen=True)
class _Output:
    """A tensor of the plain LoRA, whose data is made only when it is written."""

    dtype: Dtype
    shape: tuple[int, ...]
    data: Callable[[], bytes]


class Conversion:
    """The plain form of an adapter. `notes` tells the tenant what differs, and is empty if nothing does."""

    def __init__(self, adapter: SavedAdapter, base_model: str) -> None:
        self.rank = adapter.rank
        # Keeping the scale of the widest layers leaves them as they are, and a job's learning rate with its meaning.
        scale = max(layer.scale for layer in adapter.layers.values() if layer.rank == self.rank)
        self.alpha = min(MAX_ALPHA, max(1, round(scale * self.rank)))
        self.notes = self._describe(adapter)
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "target_modules": sorted(adapter.layers),
            "inference_mode": True,
        }
        self.config = json.dumps(config, indent=2).encode()
        outputs = {}
        for seed, (name, layer) in enumerate(sorted(adapter.layers.items())):
            down, up = tensor_names(name)
            outputs[down] = self._down(layer.down, seed)
            outputs[up] = self._up(layer.up, layer.scale / (self.alpha / self.rank))
        # The wider type goes first, so that every tensor is aligned.
        self._outputs = dict(sorted(outputs.items(), key=lambda item: -WIDTHS[item[1].dtype]))
        self._header = header_for({name: (each.dtype, each.shape) for name, each in self._outputs.items()})

    @property
    def size(self) -> int:
        """The bytes of both files."""
        data_bytes = sum(size_of(each.dtype, each.shape) for each in self._outputs.values())
        return len(self.config) + len(self._header) + data_bytes

    def write_weights(self, file: IO[bytes]) -> None:
        """Write the safetensors file, with one tensor in memory at a time."""
        file.write(self._header)
        file.writelines(output.data() for output in self._outputs.values())

    def _down(self, tensor: Tensor, seed: int) -> _Output:
        rank, inputs = tensor.shape
        if rank == self.rank:
            return _Output(tensor.dtype, tensor.shape, tensor.read_bytes)
        return _Output("F32", (self.rank, inputs), partial(_padded_down, tensor, self.rank, seed))

    def _up(self, tensor: Tensor, factor: float) -> _Output:
        outputs, rank = tensor.shape
        if rank == self.rank and factor == 1:
            return _Output(tensor.dtype, tensor.shape, tensor.read_bytes)
        return _Output("F32", (outputs, self.rank), partial(_scaled_up, tensor, self.rank, factor))

    def _describe(self, adapter: SavedAdapter) -> list[str]:
        notes = []
        if not is_plain(adapter.config):
            notes.append(
                f"It was converted to a plain LoRA with the same effect, of rank {self.rank} and alpha {self.alpha}."
            )
        if any((layer.down.name, layer.up.name) != tensor_names(name) for name, layer in adapter.layers.items()):
            notes.append(f"Its layers were given the base model's names, such as {min(adapter.layers)}.")
        if count := adapter.unused_tensors:
            notes.append(f"{count:,} tensors were left out, since they do not affect text, as a vision tower's do not.")
        return notes


def _padded_down(tensor: Tensor, rank: int, seed: int) -> bytes:
    """Return A with more rows, which are random as in a new adapter. B's zeros cancel them.

    If both matrices were padded with zeros, no gradient would ever reach the new rows and columns.
    """
    saved_rank, inputs = tensor.shape
    bound = inputs**-0.5
    padding = numpy.random.default_rng(seed).uniform(-bound, bound, (rank - saved_rank, inputs))
    return numpy.vstack([tensor.read(), padding], dtype="<f4").tobytes()


def _scaled_up(tensor: Tensor, rank: int, factor: float) -> bytes:
    """Return B times the factor, rounded once, with more columns of zeros."""
    outputs, saved_rank = tensor.shape
    scaled = tensor.read().astype(numpy.float64) * factor
    if numpy.abs(scaled).max() > numpy.finfo(numpy.float32).max:
        raise InvalidInputError(f"The adapter's tensor {tensor.name!r} overflows float32 once it is scaled.")
    padded = numpy.zeros((outputs, rank), "<f4")
    padded[:, :saved_rank] = scaled
    return padded.tobytes()
