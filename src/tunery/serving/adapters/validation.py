"""Checks an adapter's files against its base model before anything is registered or any engine sees them.

An engine given tensors that match no layer may load them and serve the base model, with no error.
"""

import io
import math
from collections.abc import Mapping
from typing import IO, Literal, Self

import numpy
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from tunery.schemas.base import InvalidInputError, Untrusted, explain
from tunery.schemas.models import ADAPTER_CONFIG, ADAPTER_WEIGHTS, RANK_CEILING, tensor_names

MAX_JSON_BYTES = 4 * 1024 * 1024
# For each dtype: its size in bytes, and its exponent's bits, which are all set in an infinity or a NaN.
_DTYPES = {"F32": (4, 0x7F80_0000), "BF16": (2, 0x7F80), "F16": (2, 0x7C00)}

# PEFT's variants of LoRA are switched on by these keys, and by any `use_*` or `*_config` key.
_VARIANTS = (
    "alora_invocation_tokens",
    "alpha_pattern",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "rank_pattern",
    "target_parameters",
    "trainable_token_indices",
)


class AdapterConfig(Untrusted):
    """PEFT's adapter_config.json, limited to plain LoRA, which vLLM, the embedded engine and training read alike."""

    model_config = ConfigDict(extra="allow")

    peft_type: Literal["LORA"]
    r: int = Field(ge=1, le=RANK_CEILING, strict=True)
    lora_alpha: float = Field(ge=1, le=1024, strict=True, multiple_of=1)
    target_modules: list[str] | str
    bias: Literal["none"] = "none"
    # Other initialisations change the base weights, and the adapter would be wrong on the unchanged ones.
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True

    @model_validator(mode="after")
    def _no_variant(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value and (name in _VARIANTS or name.startswith("use_") or name.endswith("_config")):
                raise ValueError(f"{name:.80} is not supported")
        return self


class _Tensor(Untrusted):
    """A tensor's entry in the header of a safetensors file."""

    dtype: Literal["F32", "BF16", "F16"]
    shape: tuple[int, int]
    data_offsets: tuple[int, int]


_header_parser = TypeAdapter(dict[str, dict[str, object]])
_metadata_parser = TypeAdapter(dict[str, str])


def check_adapter(files: Mapping[str, IO[bytes]], modules: Mapping[str, tuple[int, int]]) -> AdapterConfig:
    """Return an adapter's config, or raise InvalidInputError if its files are damaged or do not fit the base model.

    `modules` gives the shape, as (outputs, inputs), of each of the base model's linear layers.
    """
    text = files[ADAPTER_CONFIG].read(MAX_JSON_BYTES + 1)
    if len(text) > MAX_JSON_BYTES:
        raise InvalidInputError(f"{ADAPTER_CONFIG} is larger than {MAX_JSON_BYTES // 2**20} MB.")
    try:
        config = AdapterConfig.model_validate_json(text)
    except ValidationError as error:
        raise InvalidInputError(f"{ADAPTER_CONFIG} does not describe a plain LoRA: {explain(error.errors())}") from None
    try:
        tensors = _read_header(files[ADAPTER_WEIGHTS])
    except ValidationError as error:
        problem = explain(error.errors())
        raise InvalidInputError(
            f"{ADAPTER_WEIGHTS} is cut off, or is not safetensors of LoRA matrices: {problem}"
        ) from None
    expected_shapes: dict[str, tuple[int, int]] = {}
    for name, (outputs, inputs) in modules.items():
        down, up = tensor_names(name)
        if down in tensors or up in tensors:
            targets = config.target_modules  # a string is a regular expression, which is untrusted and so is not run
            if isinstance(targets, list) and not any(f".{name}".endswith(f".{target}") for target in targets):
                raise InvalidInputError(f"The adapter has tensors for {name}, which its target_modules leave out.")
            expected_shapes |= {down: (config.r, inputs), up: (outputs, config.r)}
    if unmatched := sorted(tensors.keys() - expected_shapes.keys()):
        example = tensor_names(min(modules, default=""))[0]
        raise InvalidInputError(
            f"The adapter's tensor {unmatched[0]!r:.200} matches no layer of the base model, "
            f"whose names are like {example!r}."
        )
    for name in sorted(expected_shapes):
        if name not in tensors or tensors[name].shape != expected_shapes[name]:
            raise InvalidInputError(f"The adapter needs a tensor {name!r} of shape {expected_shapes[name]}.")
    _require_finite(files[ADAPTER_WEIGHTS], tensors)
    return config


def _require_finite(file: IO[bytes], tensors: Mapping[str, _Tensor]) -> None:
    data_bytes = max(tensor.data_offsets[1] for tensor in tensors.values())
    # Tensors are read in the file's order, because seeking is slow on S3.
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].data_offsets):
        start, end = tensor.data_offsets
        width, exponent_bits = _DTYPES[tensor.dtype]
        file.seek(start - data_bytes, io.SEEK_END)
        bits = numpy.frombuffer(file.read(end - start), f"<u{width}")
        if ((bits & exponent_bits) == exponent_bits).any():
            raise InvalidInputError(f"The adapter's tensor {name!r} holds NaN or infinity.")


def _read_header(file: IO[bytes]) -> dict[str, _Tensor]:
    """Return the tensors that a safetensors file lists, after checking that their data exactly fills the file.

    The file holds the header's length in 8 bytes, then the header as JSON, and then the tensors' data.
    """
    header_bytes = int.from_bytes(file.read(8), "little")
    header = _header_parser.validate_json(file.read(header_bytes) if header_bytes <= MAX_JSON_BYTES else b"")
    _metadata_parser.validate_python(header.pop("__metadata__", {}))
    tensors = {name: _Tensor.model_validate(entry) for name, entry in header.items()}
    end = 0
    for tensor in sorted(tensors.values(), key=lambda tensor: tensor.data_offsets):
        start = end
        end += math.prod(tensor.shape) * _DTYPES[tensor.dtype][0]
        if tensor.data_offsets != (start, end):
            raise InvalidInputError(f"{ADAPTER_WEIGHTS} is damaged: its tensors overlap or leave gaps.")
    if not tensors or 8 + header_bytes + end != file.seek(0, io.SEEK_END):
        raise InvalidInputError(f"{ADAPTER_WEIGHTS} is empty or cut off.")
    return tensors
