"""Checks an adapter's files against its base model before anything is registered or any engine sees them.

An engine given tensors that match no layer may load them and serve the base model, with no error.
"""

import math
from collections.abc import Mapping
from typing import IO, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from tunery.core.blobs import BlobStore
from tunery.schemas.base import InvalidInputError, explain
from tunery.schemas.models import ADAPTER_CONFIG, ADAPTER_WEIGHTS

MAX_JSON_BYTES = 4 * 1024 * 1024
_ITEM_BYTES = {"F32": 4, "BF16": 2, "F16": 2}


class AdapterConfig(BaseModel):
    peft_type: Literal["LORA"]
    r: int = Field(ge=1, le=64)
    lora_alpha: int = Field(ge=1, le=1024)
    bias: Literal["none"] = "none"
    use_dora: Literal[False] = False
    use_rslora: Literal[False] = False


class _Tensor(BaseModel):
    dtype: Literal["F32", "BF16", "F16"]
    shape: tuple[int, int]
    data_offsets: tuple[int, int]


_header = TypeAdapter(dict[str, dict[str, object]])


def check_adapter(blobs: BlobStore, prefix: str, modules: Mapping[str, tuple[int, int]]) -> AdapterConfig:
    """`modules` gives the outputs and inputs of each of the base model's linear layers."""
    try:
        with blobs.open(prefix + ADAPTER_CONFIG) as file:
            config = AdapterConfig.model_validate_json(file.read(MAX_JSON_BYTES))
        with blobs.open(prefix + ADAPTER_WEIGHTS) as file:
            tensors = _read_tensors(file, blobs.size(prefix + ADAPTER_WEIGHTS))
    except ValidationError as error:
        raise InvalidInputError(f"This is not a plain LoRA adapter: {explain(error.errors())}") from None
    expected: dict[str, tuple[int, int]] = {}
    for name, (outputs, inputs) in modules.items():
        down, up = (f"base_model.model.{name}.lora_{side}.weight" for side in "AB")
        if down in tensors or up in tensors:
            expected |= {down: (config.r, inputs), up: (outputs, config.r)}
    for name in sorted(expected.keys() | tensors.keys()):
        if name not in expected:
            raise InvalidInputError(f"The adapter's tensor {name!r:.200} matches no layer of the base model.")
        if name not in tensors or tensors[name].shape != expected[name]:
            raise InvalidInputError(f"The adapter needs a tensor {name!r} of shape {expected[name]}.")
    return config


def _read_tensors(file: IO[bytes], size: int) -> dict[str, _Tensor]:
    length = int.from_bytes(file.read(8), "little")
    header = _header.validate_json(file.read(min(length, MAX_JSON_BYTES)))
    tensors = {name: _Tensor.model_validate(entry) for name, entry in header.items() if name != "__metadata__"}
    end = 0
    for tensor in sorted(tensors.values(), key=lambda tensor: tensor.data_offsets):
        start, end = end, end + math.prod(tensor.shape) * _ITEM_BYTES[tensor.dtype]
        if tensor.data_offsets != (start, end):
            raise InvalidInputError(f"{ADAPTER_WEIGHTS} is damaged: its tensors overlap or leave gaps.")
    if not tensors or 8 + length + end != size:
        raise InvalidInputError(f"{ADAPTER_WEIGHTS} is empty or cut off.")
    return tensors
