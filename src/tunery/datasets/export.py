"""Writes rows as CSV that a spreadsheet reads as text."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def csv_lines(rows: Iterable[Sequence[object]]) -> Iterator[bytes]:
    """It starts with a byte-order mark, without which Excel does not read UTF-8."""
    yield "\ufeff".encode()
    for row in rows:
        line = io.StringIO()
        csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(map(_inert, row))
        yield line.getvalue().encode()


def _inert(cell: object) -> object:
    risky = isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_STARTS) or cell.startswith(("\t", "\r")))
    return f"'{cell}" if risky else cell
