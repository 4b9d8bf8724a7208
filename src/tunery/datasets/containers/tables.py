"""What CSV files and workbooks share: finding the header, and pairing each row's cells with its names."""

from collections import Counter
from collections.abc import Sequence
from statistics import mode
from typing import NamedTuple

from tunery.datasets.records import RecordError, upload_with

HEADER_WITHIN_LINES = 50

# The sets of names that mark a line as the header, in groups. A header with a set from an earlier group is preferred.
PromptColumns = Sequence[Sequence[Sequence[str]]]


class Header(NamedTuple):
    """A line that may be a table's header."""

    line: int
    names: list[str]
    delimiter: str = ""


class Outline(NamedTuple):
    """The names of a table's columns, and of its workbook's sheets."""

    names: list[str]
    sheets: list[str]


def column_names(cells: Sequence[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def find_header(candidates: Sequence[Header], prompt_columns: PromptColumns) -> Header | None:
    """Return the first of the candidates that has the prompt's column, which skips any title above it."""
    for group in prompt_columns:
        if matches := [each for each in candidates if any(map(set(each.names).issuperset, group))]:
            # A title may be just the column's name, so prefer a line with several columns that follows close behind.
            wider = [
                match for match in matches if sum(map(bool, match.names)) > 1 and match.line <= matches[0].line + 3
            ]
            return (wider or matches)[0]
    return None


def check_header(header: Header) -> None:
    if repeated := [name for name, count in Counter(header.names).items() if name and count > 1]:
        raise RecordError(header.line, f"two columns are called {repeated[0]!r:.100}. Rename one.")


def likeliest_header(rows: Sequence[Header]) -> Header:
    """Return the first row that is as wide as most are, for a table whose prompt column is not known."""
    filled = [row for row in rows if any(row.names)]
    if not filled:
        return Header(1, [])
    # Of equally common widths `mode` takes the first that it meets, which must not be a title's.
    usual_width = mode(width(row) for row in reversed(filled))
    first_two = [row for row in filled if width(row) >= usual_width][:2]
    # A row that names groups of columns has gaps. An empty first cell is no gap, since pandas leaves its index unnamed.
    return min(first_two, key=lambda row: row.names[1 : width(row)].count(""))


def width(header: Header) -> int:
    """Return the number of cells up to the last that has a name."""
    return max(number for number, name in enumerate(header.names, start=1) if name)


def no_header(likeliest: Header, prompt_columns: PromptColumns) -> RecordError:
    """Return the error for a table with no prompt column. It shows the names in the likeliest header."""
    wanted = " or ".join(repr(names[0]) for names in prompt_columns[0] if len(names) == 1)
    return RecordError(
        likeliest.line,
        f"no header has a column {wanted:.300}. This line has: {', '.join(filter(None, likeliest.names)):.300}. "
        f"To name the prompt's column, {upload_with('user', 'NAME')}.",
    )


def holds_a_row(header: Header, cells: Sequence[str]) -> bool:
    """Return whether a line is neither blank nor a repeat of the header."""
    return any(cell.strip() for cell in cells) and column_names(cells) != header.names


def table_record(header: Header, cells: Sequence[str]) -> dict[str, str]:
    """Pair the cells with the header's names. Spaces around a cell are removed, unless it has several lines."""
    pairs = zip(header.names, cells, strict=False)
    return {name: cell if "\n" in cell else cell.strip() for name, cell in pairs if name}
