"""Writes rows as CSV that is safe to open in a spreadsheet: no cell of text is run as a formula."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def csv_lines(rows: Iterable[Sequence[object]]) -> Iterator[bytes]:
    """Yield the CSV line by line, after a byte-order mark, without which Excel does not read UTF-8."""
    yield "\ufeff".encode()
    for row in rows:
        line = io.StringIO()
        csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(map(_escape_formula, row))
        yield line.getvalue().encode()


def _escape_formula(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    risky = isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_STARTS) or cell.startswith(("\t", "\r")))
    return f"'{cell}" if risky else cell
