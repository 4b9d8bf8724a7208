"""Reads and writes safetensors files one tensor at a time.

The safetensors library needs a path or the whole content, and cannot give bfloat16 to NumPy. A file holds its header's
length in 8 bytes, then the header as JSON, and then the tensors' data.
"""

import io
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any, Literal

import numpy
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter, ValidationError

from tunery.schemas.base import InvalidInputError, Untrusted, explain
from tunery.schemas.models import ADAPTER_WEIGHTS

MAX_JSON_BYTES = 4 * 1024 * 1024
Dtype = Literal["F32", "BF16", "F16"]
WIDTHS = {"F32": 4, "BF16": 2, "F16": 2}  # in bytes


class _Entry(Untrusted):
    """A tensor's entry in the header."""

    dtype: Dtype
    shape: tuple[int, ...] = Field(max_length=8)
    data_offsets: tuple[int, int]


_header_parser = TypeAdapter(dict[str, dict[str, object]])
_metadata_parser = TypeAdapter(dict[str, str])


@dataclass(frozen=True)
class Tensor:
    """A tensor in an open file, from the byte at `start`."""

    file: IO[bytes]
    name: str
    dtype: Dtype
    shape: tuple[int, ...]
    start: int

    def read_bytes(self) -> bytes:
        self.file.seek(self.start)
        return self.file.read(size_of(self.dtype, self.shape))

    def read(self) -> NDArray[numpy.float32]:
        return as_float32(self.read_bytes(), self.dtype).reshape(self.shape)


def as_float32(data: bytes, dtype: str) -> NDArray[numpy.float32]:
    """Return stored values in float32, which holds those of every type in `WIDTHS` exactly."""
    values: NDArray[Any]
    if dtype == "BF16":  # which is the upper half of a float32
        values = (numpy.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")
    else:
        values = numpy.frombuffer(data, f"<f{WIDTHS[dtype]}")
    return values.astype(numpy.float32, copy=False)


def size_of(dtype: Dtype, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * WIDTHS[dtype]


def list_tensors(file: IO[bytes]) -> dict[str, Tensor]:
    """Return a file's tensors in the order of their data, after checking that this data exactly fills the file."""
    header_bytes = int.from_bytes(file.read(8), "little")
    try:
        header = _header_parser.validate_json(file.read(header_bytes) if header_bytes <= MAX_JSON_BYTES else b"")
        _metadata_parser.validate_python(header.pop("__metadata__", {}))
        entries = {name: _Entry.model_validate(entry) for name, entry in header.items()}
    except ValidationError as error:
        problem = explain(error.errors())
        raise InvalidInputError(
            f"{ADAPTER_WEIGHTS} is cut off, or is not safetensors of LoRA matrices: {problem}"
        ) from None
    tensors = {}
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        start = end
        end += size_of(entry.dtype, entry.shape)
        if entry.data_offsets != (start, end) or end < start:
            raise InvalidInputError(f"{ADAPTER_WEIGHTS} is damaged: its tensors overlap or leave gaps.")
        tensors[name] = Tensor(file, name, entry.dtype, entry.shape, 8 + header_bytes + start)
    if not tensors or 8 + header_bytes + end != file.seek(0, io.SEEK_END):
        raise InvalidInputError(f"{ADAPTER_WEIGHTS} is empty or cut off.")
    return tensors


def header_for(tensors: Mapping[str, tuple[Dtype, tuple[int, ...]]]) -> bytes:
    """Return all that precedes the data in a file that holds tensors of these types and shapes, in this order."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (dtype, shape) in tensors.items():
        start = end
        end += size_of(dtype, shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # so that the data is aligned
    return len(text).to_bytes(8, "little") + text
