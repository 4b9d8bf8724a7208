"""Reads Parquet in a process of its own, whose memory is limited: a few kilobytes can unpack to many gigabytes."""

import math
import os
import resource
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from tunery.datasets.records import MAX_ROW_CHARACTERS, RecordError, Records

MAX_MEMORY_BYTES = 1024**3
_TOO_LARGE = "it takes more than 1 GB to unpack. Shorten its rows, or save it with a smaller row_group_size."
# These stop Arrow and OpenBLAS from reserving memory that they do not use, which would count against the limit.
_ENVIRONMENT = {"ARROW_DEFAULT_MEMORY_POOL": "system", "OPENBLAS_NUM_THREADS": "1"}


def read_parquet(path: Path) -> Records:
    """Yield the file's rows, numbered from 1.

    The child process runs this module. It writes each row as a line of JSON, and reports a problem as a JSON string.
    """
    command = [sys.executable, "-P", "-m", __name__, str(path)]
    number = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | _ENVIRONMENT) as process:
        try:
            for number, line in enumerate(process.stdout or [], start=1):
                # A line is left unfinished if the process runs out of memory while writing it.
                record = from_json(line) if line.endswith(b"\n") else _TOO_LARGE
                if isinstance(record, str):
                    raise RecordError(number, record)
                yield number, record
            if process.wait():
                raise RecordError(number + 1, f"not a readable Parquet file, or {_TOO_LARGE}")
        except ValueError as error:
            raise RecordError(number, f"it cannot be read as JSON ({error}).") from None
        finally:
            process.kill()


def _lines(path: str) -> Iterator[bytes]:
    """Yield the lines that the child process writes."""
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, buffer_size=1024 * 1024, pre_buffer=False) as file:
            for batch in file.iter_batches(batch_size=64, use_threads=False):
                for row in batch.to_pylist():
                    line = to_json(_jsonable(row))
                    if len(line) > 8 * MAX_ROW_CHARACTERS:
                        raise RecordError(0, "the row holds too much text. Shorten it.")
                    yield line
    except RecordError as error:
        yield to_json(str(error))
    except MemoryError:
        yield to_json(_TOO_LARGE)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        yield to_json(f"not a readable Parquet file ({error!s:.200}).")


def _jsonable(value: Any) -> Any:
    """Convert a value to types that JSON has. Dates and decimals become text."""
    if isinstance(value, dict):
        return {name: _jsonable(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(inner) for inner in value]
    if isinstance(value, bytes):
        raise RecordError(0, "a column holds bytes. Remove it, or store it as text.")
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if value is None or isinstance(value, str | int | float) else str(value)


if __name__ == "__main__":
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    sys.stdout.buffer.writelines(line + b"\n" for line in _lines(sys.argv[1]))
