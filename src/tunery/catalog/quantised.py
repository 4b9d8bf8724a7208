"""Reads how a checkpoint is quantised, and checks that Tunery can train on it, or serve it in place of another.

Each check raises `UnusableError`. The limits on each method are those of the pinned release of vLLM.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import numpy
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from tunery.adapter_files.tensor_files import WIDTHS, as_float32
from tunery.families.architecture import Architecture
from tunery.families.spellings import BESIDE_TEXT
from tunery.memory.dimensions import Dimensions
from tunery.schemas.base import explain
from tunery.schemas.models import Quantisation, QuantisationMethod
from tunery.weights import stored_tensors

METHODS: tuple[QuantisationMethod, ...] = get_args(QuantisationMethod)
# Rounding the embeddings to another 16-bit type moves them by less than this share.
MAX_EMBEDDING_GAP = 0.01
COMPARED_EMBEDDING_VALUES = 2**20
_SIZES = {
    "model_type": "model type",
    "layers": "number of layers",
    "hidden": "hidden size",
    "inner": "MLP width",
    "heads": "number of attention heads",
    "key_heads": "number of key-value heads",
    "head_size": "head size",
    "experts": "number of experts",
    "vocabulary": "vocabulary size",
}
_COMPRESSED_FORMATS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized")


class UnusableError(ValueError):
    """A checkpoint cannot be used. The message completes a sentence that starts with the checkpoint's name."""


class _WeightScheme(BaseModel):
    actorder: str | bool | None = None


class _Group(BaseModel):
    weights: _WeightScheme | None = None
    input_activations: object = None


class _Settings(BaseModel):
    """The fields of a `quantization_config` that decide whether it can be used. Each method has only some."""

    quant_method: str = "an unnamed method"
    bits: int = 4
    version: object = "gemm"
    sym: bool = True
    desc_act: bool = False
    group_size: int | None = None
    checkpoint_format: str = "gptq"
    format: str | None = None
    config_groups: dict[str, _Group] = {}
    weight_block_size: tuple[int, int] | None = None


def read_quantisation(folder: Path) -> Quantisation | None:
    """Return how the checkpoint is quantised, or None if it is not. Raise if vLLM cannot serve it."""
    if not (settings := _settings(folder)):
        return None
    method = next((known for known in METHODS if known == settings.quant_method.lower()), None)
    if not method:
        raise UnusableError(f"is quantised with {settings.quant_method:.50}. The methods are {', '.join(METHODS)}.")
    if obstacle := next(_obstacles(method, settings, Architecture.read(folder)), None):
        raise UnusableError(f"is quantised with {method}, in a form that cannot be served: {obstacle}.")
    sizes = (tensor.bytes for name, tensor in stored_tensors(folder).items() if not BESIDE_TEXT.search(name))
    return Quantisation(method=method, weight_bytes=sum(sizes))


def require_trainable(folder: Path) -> None:
    """Raise unless the checkpoint is unquantised, or vLLM serves it and transformers dequantises it rightly."""
    quantisation = read_quantisation(folder)
    settings = _settings(folder)
    if not (quantisation and settings) or quantisation.method == "mxfp4":
        return
    advice = "Add the unquantised model, and name this one as its serving weights (--serving-weights)."
    if quantisation.method != "fp8":
        raise UnusableError(f"is quantised with {quantisation.method}, which jobs cannot train on. {advice}")
    tensors = stored_tensors(folder)
    for name, tensor in tensors.items():
        if not tensor.dtype.startswith("F8") or name.endswith("_scale_inv"):
            continue
        # In both of these cases, transformers would load wrong weights without complaint.
        if f"{name}_scale_inv" not in tensors:
            raise UnusableError(f"has no {name}_scale_inv, so jobs cannot dequantise it. {advice}")
        blocks = zip(tensor.shape[-2:], settings.weight_block_size or (), strict=False)
        if any(size > block and size % block for size, block in blocks):
            raise UnusableError(f"has a partial block in {name}, so jobs cannot dequantise it. {advice}")


def require_copy_of(source: Path, folder: Path, context_length: int) -> None:
    """Raise unless the checkpoint in `folder` can answer in place of the one in `source`."""
    expected = Dimensions.read(source)
    found = Dimensions.read(folder)
    for field, words in _SIZES.items():
        if getattr(found, field) != getattr(expected, field):
            raise UnusableError(
                f"is another model: its {words} is {getattr(found, field)}, not {getattr(expected, field)}."
            )
    limit = _text_config(folder).get("max_position_embeddings")
    if isinstance(limit, int) and limit < context_length:
        raise UnusableError(f"has a context of only {limit:,} tokens. Lower context_length to that.")
    if missing := _end_ids(source) - _end_ids(folder):
        raise UnusableError(f"does not end a turn on token {min(missing)}. Give it the model's generation_config.json.")
    original = _first_embeddings(source)
    copied = _first_embeddings(folder)
    if original is None or copied is None:
        return
    if original.shape != copied.shape or numpy.std(copied - original) > MAX_EMBEDDING_GAP * numpy.std(original):
        raise UnusableError("has other embeddings, so it was quantised from other weights, or rotated.")


def _obstacles(method: QuantisationMethod, settings: _Settings, architecture: Architecture) -> Iterator[str]:
    if method == "awq" and (settings.bits != 4 or str(settings.version).lower() != "gemm"):
        yield "only 4 bits in the GEMM layout can"
    if method == "gptq":
        if settings.bits not in (4, 8) or not settings.sym or settings.checkpoint_format != "gptq":
            yield "only symmetric 4 and 8 bits in the `gptq` format can"
        if settings.desc_act and settings.group_size != -1:
            yield "its groups are in activation order (desc_act)"
    if method == "mxfp4" and architecture.model_type != "gpt_oss":
        yield "it is not a gpt-oss model"
    if method == "compressed-tensors":
        if settings.format not in _COMPRESSED_FORMATS:
            yield f"its format is {settings.format!s:.50}, and not one of {', '.join(_COMPRESSED_FORMATS)}"
        for group in settings.config_groups.values():
            if group.weights and group.weights.actorder in (True, "group", "dynamic"):
                yield "its groups are in activation order (actorder)"
            if settings.format == "pack-quantized" and group.input_activations:
                yield "packed weights with quantised activations run on only some generations of GPU"


def _settings(folder: Path) -> _Settings | None:
    values = _text_config(folder).get("quantization_config")
    try:
        return _Settings.model_validate(values) if values else None
    except ValidationError as error:
        raise UnusableError(f"has an invalid quantization_config: {explain(error.errors())}") from None


def _text_config(folder: Path) -> Mapping[str, Any]:
    config: dict[str, Any] = json.loads((folder / "config.json").read_bytes())
    return config | {name: value for name, value in (config.get("text_config") or {}).items() if value is not None}


class _Generation(BaseModel):
    eos_token_id: int | list[int] | None = None


def _end_ids(folder: Path) -> set[int]:
    """Return the tokens that end a turn, from the file in which vLLM looks for them."""
    path = folder / "generation_config.json"
    try:
        values = json.loads(path.read_bytes()) if path.exists() else _text_config(folder)
        ids = _Generation.model_validate(values).eos_token_id
    except ValueError:
        raise UnusableError("cannot be compared with the model, since an eos_token_id cannot be read.") from None
    return {ids} if isinstance(ids, int) else set(ids or [])


def _first_embeddings(folder: Path) -> NDArray[numpy.float32] | None:
    """Return the start of the embedding matrix, or None if that is quantised or has an unusual name."""
    for name, tensor in stored_tensors(folder).items():
        if name.endswith("embed_tokens.weight") and tensor.dtype in WIDTHS:
            with tensor.path.open("rb") as file:
                file.seek(tensor.offset)
                data = file.read(min(tensor.bytes, COMPARED_EMBEDDING_VALUES * WIDTHS[tensor.dtype]))
            return as_float32(data, tensor.dtype)
    return None
