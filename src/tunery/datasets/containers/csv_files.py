"""Reads CSV and TSV. A cell is always text, so leading zeros survive."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tunery.datasets.containers import tables
from tunery.datasets.containers.streams import limit_blank_lines, lines
from tunery.datasets.containers.tables import Header, Outline, PromptColumns
from tunery.datasets.records import MAX_ROW_CHARACTERS, RecordError, Records

_QUOTE_ADVICE = 'Put a cell that has a quote between quotes, and write each quote inside it as "".'
csv.field_size_limit(MAX_ROW_CHARACTERS)


def read_delimited(path: Path, prompt_columns: PromptColumns, tabs: bool = False) -> Records:
    """Yield each record with the line that it starts on, skipping blank lines and repeats of the header.

    The header is the first line that has one of `prompt_columns`. Finding it settles the delimiter, and skips any title
    above it. `tabs` says to try tabs as the delimiter first.
    """
    numbered = lines(path)
    top = list(itertools.islice(numbered, tables.HEADER_WITHIN_LINES))
    header = _find_header(top, prompt_columns, tabs)
    start = header.line + 1  # the first line of the record being read
    size = 0  # its characters so far
    blank_lines = itertools.count(1)

    def texts() -> Iterator[str]:
        nonlocal size
        for _, text in itertools.chain(top[header.line :], numbered):
            size += len(text)
            if size > MAX_ROW_CHARACTERS + 1:
                raise RecordError(start, f"longer than {MAX_ROW_CHARACTERS:,} characters. Is a quote left open?")
            yield text

    reader = csv.reader(texts(), delimiter=header.delimiter, strict=True, skipinitialspace=header.delimiter != "\t")
    try:
        for cells in reader:
            if tables.holds_a_row(header, cells):
                _check_cells(start, header, cells)
                yield start, tables.table_record(header, cells)
            else:
                limit_blank_lines(start, next(blank_lines))
            start = header.line + reader.line_num + 1
            size = 0
    except csv.Error as error:
        raise RecordError(start, f"its quotes do not pair up ({error}). {_QUOTE_ADVICE}") from None


def read_outline(path: Path, prompt_columns: PromptColumns, tabs: bool = False) -> Outline:
    top = list(itertools.islice(lines(path), tables.HEADER_WITHIN_LINES))
    header = _header_with_prompt(top, prompt_columns, tabs) or _likeliest_header(top)
    return Outline(header.names, [])


def _find_header(top: list[tuple[int, str]], prompt_columns: PromptColumns, tabs: bool) -> Header:
    header = _header_with_prompt(top, prompt_columns, tabs)
    if not header:
        raise tables.no_header(_likeliest_header(top), prompt_columns)
    tables.check_header(header)
    if top[header.line - 1][1].count('"') % 2:
        raise RecordError(header.line, "a column's name has a line break or a stray quote. Put each name on one line.")
    return header


def _header_with_prompt(top: list[tuple[int, str]], prompt_columns: PromptColumns, tabs: bool) -> Header | None:
    """Split each of the file's first lines by each delimiter, and return the split that has the prompt's column."""
    splits = [
        Header(line, _split_names(text, delimiter), delimiter)
        for line, text in top
        for delimiter in ("\t,;" if tabs else ",;\t")
    ]
    return tables.find_header(splits, prompt_columns)


def _likeliest_header(top: list[tuple[int, str]]) -> Header:
    """Return the likeliest header, by the delimiter that splits the most rows into the same number of cells."""

    def evenly_split(rows: list[Header]) -> int:
        return max(Counter(len(row.names) for row in rows if len(row.names) > 1).values(), default=0)

    return tables.likeliest_header(max((_split_rows(top, delimiter) for delimiter in "\t,;"), key=evenly_split))


def _split_rows(top: list[tuple[int, str]], delimiter: str) -> list[Header]:
    reader = csv.reader((text for _, text in top), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    rows = []
    with suppress(csv.Error):  # a quote that is left open ends the rows
        for cells in reader:
            rows.append(Header(reader.line_num, tables.column_names(cells), delimiter))
    return rows


def _split_names(text: str, delimiter: str) -> list[str]:
    return tables.column_names(next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), []))


def _check_cells(line: int, header: Header, cells: list[str]) -> None:
    """Refuse a row that a stray quote or delimiter has split in the wrong places."""
    if header.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
        raise RecordError(line, f"a quote swallows the next row. {_QUOTE_ADVICE}")
    width = tables.width(header)
    problem = f"has {len(cells)} cell(s), and the header has {width}."
    if len(cells) < width:
        raise RecordError(
            line, f"{problem} Add the missing cells, and put a cell that has a line break between quotes."
        )
    if any(cell.strip() for cell in cells[width:]):
        raise RecordError(line, f"{problem} Put a cell that has {header.delimiter!r} between quotes.")
