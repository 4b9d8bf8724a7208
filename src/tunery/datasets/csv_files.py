"""Reads CSV and TSV. A cell is always text, so leading zeros survive."""

import csv
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from tunery.datasets.records import MAX_ROW_CHARACTERS, RecordError, Records, lines

HEADER_WITHIN_LINES = 50
_QUOTE_ADVICE = 'Put a cell that has a quote between quotes, and write each quote inside it as "".'
csv.field_size_limit(MAX_ROW_CHARACTERS)


def read_delimited(path: Path, prompt_columns: Collection[str], tabs: bool = False) -> Records:
    """Yield each record with the line that it starts on, skipping blank lines and repeats of the header.

    The header is the first line that has one of `prompt_columns`. Finding it settles the delimiter, and skips any title
    above it. `tabs` says to try tabs as the delimiter first.
    """
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        numbered = lines(file)
        top = list(itertools.islice(numbered, HEADER_WITHIN_LINES))
        header_line, delimiter, names = _find_header(top, prompt_columns, tabs)
        numbered = itertools.chain(top[header_line:], numbered)
        start = header_line + 1  # the first line of the record being read
        size = 0  # its characters so far

        def texts() -> Iterator[str]:
            nonlocal size
            for _, text in numbered:
                size += len(text)
                if size > MAX_ROW_CHARACTERS + 1:
                    raise RecordError(start, f"longer than {MAX_ROW_CHARACTERS:,} characters. Is a quote left open?")
                yield text

        reader = csv.reader(texts(), delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t")
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells) and _names(cells) != names:
                    yield start, _record(start, names, cells, delimiter)
                start = header_line + reader.line_num + 1
                size = 0
        except csv.Error as error:
            raise RecordError(start, f"its quotes do not pair up ({error}). {_QUOTE_ADVICE}") from None


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def _find_header(top: list[tuple[int, str]], prompt_columns: Collection[str], tabs: bool) -> _Header:
    """Split each of the file's first lines by each delimiter, and return the split that is the header."""
    splits = [
        _Header(line, delimiter, _names(next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])))
        for line, text in top
        for delimiter in ("\t,;" if tabs else ",;\t")
    ]
    if matches := [split for split in splits if set(split.names) & set(prompt_columns)]:
        # A title may be just the column's name, so prefer a line with several columns that follows close behind.
        wider = [split for split in matches if sum(map(bool, split.names)) > 1 and split.line <= matches[0].line + 3]
        line, _, names = header = (wider or matches)[0]
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise RecordError(line, f"two columns are called {repeated[0]!r:.100}. Rename one.")
        if top[line - 1][1].count('"') % 2:
            raise RecordError(line, "a column's name has a line break or a stray quote. Put each name on one line.")
        return header
    # Show the user the likeliest header, which is the widest of the first five lines (each was split three ways).
    candidates = [(line, list(filter(None, names))) for line, _, names in splits[:15]]
    line, names = max(candidates, key=lambda candidate: len(candidate[1]), default=(1, []))
    problem = f"no header has a column {' or '.join(map(repr, prompt_columns))}. This line has: {', '.join(names):.300}"
    raise RecordError(line, f"{problem}. Name the column that holds the prompt in `columns`.")


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _record(line: int, names: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    """Pair the cells with the header's names. Spaces around a cell are removed, unless it has several lines."""
    if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
        raise RecordError(line, f"a quote swallows the next row. {_QUOTE_ADVICE}")
    width = max(index for index, name in enumerate(names) if name) + 1
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        problem = f"has {len(cells)} cell(s), and the header has {width}."
        raise RecordError(line, f"{problem} Put a cell that has {delimiter!r} or a line break between quotes.")
    return {name: cell if "\n" in cell else cell.strip() for name, cell in zip(names, cells, strict=False) if name}
