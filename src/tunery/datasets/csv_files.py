"""Reads CSV and TSV. A cell is always text, so leading zeros survive."""

import csv
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from tunery.datasets.records import MAX_ROW_CHARACTERS, RecordError, Records, lines

HEADER_WITHIN_LINES = 50
csv.field_size_limit(MAX_ROW_CHARACTERS)


def read_delimited(path: Path, prompt_columns: Collection[str], tabs: bool = False) -> Records:
    """The header is the first line that has one of `prompt_columns`. That settles the delimiter, and skips titles."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        numbered = lines(file)
        top = list(itertools.islice(numbered, HEADER_WITHIN_LINES))
        header_line, delimiter, names = _header(top, prompt_columns, tabs)
        numbered = itertools.chain(top[header_line:], numbered)
        start, size = header_line + 1, 0

        def texts() -> Iterator[str]:
            nonlocal size
            for _, text in numbered:
                if (size := size + len(text)) > MAX_ROW_CHARACTERS + 1:
                    raise RecordError(start, f"longer than {MAX_ROW_CHARACTERS:,} characters. Is a quote left open?")
                yield text

        reader = csv.reader(texts(), delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t")
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells) and _names(cells) != names:
                    yield start, _record(start, names, cells, delimiter)
                start, size = header_line + reader.line_num + 1, 0
        except csv.Error as error:
            advice = 'Put a cell that has a quote between quotes, and write its own as "".'
            raise RecordError(start, f"its quotes do not pair up ({error}). {advice}") from None


def _header(top: list[tuple[int, str]], wanted: Collection[str], tabs: bool) -> tuple[int, str, list[str]]:
    splits = [
        (line, delimiter, _names(next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])))
        for line, text in top
        for delimiter in ("\t,;" if tabs else ",;\t")
    ]
    if found := [split for split in splits if set(split[2]) & set(wanted)]:
        # A title may be the column's name alone, and the header then follows close behind.
        wider = [split for split in found if sum(map(bool, split[2])) > 1 and split[0] <= found[0][0] + 3]
        line, _, names = header = (wider or found)[0]
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise RecordError(line, f"two columns are called {repeated[0]!r:.100}. Rename one.")
        if top[line - 1][1].count('"') % 2:
            raise RecordError(line, "a column's name has a line break or a stray quote. Put each name on one line.")
        return header
    seen = [(line, [name for name in names if name]) for line, _, names in splits[:15]]
    line, names = max(seen, key=lambda each: len(each[1]), default=(1, []))
    problem = f"no header has a column {' or '.join(map(repr, wanted))}. This line has: {', '.join(names):.300}"
    raise RecordError(line, f"{problem}. Name the column that holds the prompt in `columns`.")


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _record(line: int, names: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
        raise RecordError(line, 'a quote swallows the next row. Put that cell between quotes, and write its own as "".')
    named = max(at for at, name in enumerate(names) if name) + 1
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        problem = f"has {len(cells)} cell(s), and the header has {named}."
        raise RecordError(line, f"{problem} Put a cell that has {delimiter!r} or a line break between quotes.")
    return {name: cell if "\n" in cell else cell.strip() for name, cell in zip(names, cells, strict=False) if name}
