"""Reads a base model's tensors from its files one at a time, and dequantises them as transformers does."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tunery.weights import StoredTensor, stored_tensors


@dataclass(frozen=True)
class BaseTensor:
    elements: int
    read: Callable[[], torch.Tensor]


def base_tensors(folder: Path, keep_mxfp4: bool) -> dict[str, BaseTensor]:
    """Return the tensors that a merged model has, by their names in its files. Scales are folded into their weights."""
    stored = stored_tensors(folder)
    tensors = {}
    scales = set()
    for name, tensor in stored.items():
        stem = name.removesuffix("_blocks")
        if scale := stored.get(f"{name}_scale_inv"):
            tensors[name] = BaseTensor(tensor.elements, partial(_read_fp8, tensor, scale))
            scales |= {scale.name, f"{name.removesuffix('.weight')}.activation_scale"}
        elif (scale := stored.get(f"{stem}_scales")) and stem != name and not keep_mxfp4:
            tensors[stem] = BaseTensor(2 * tensor.elements, partial(_read_mxfp4, tensor, scale))
            scales.add(scale.name)
        else:
            tensors[name] = BaseTensor(tensor.elements, tensor.read)
    return {name: tensor for name, tensor in tensors.items() if name not in scales}


def _read_fp8(weight: StoredTensor, scale: StoredTensor) -> torch.Tensor:
    return Fp8Dequantize(None)._dequantize_one(weight.read(), scale.read(), torch.float32)


def _read_mxfp4(blocks: StoredTensor, scales: StoredTensor) -> torch.Tensor:
    return convert_moe_packed_tensors(blocks.read(), scales.read())  # bfloat16 holds every MXFP4 value exactly
