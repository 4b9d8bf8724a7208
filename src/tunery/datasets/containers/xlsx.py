"""Reads one sheet of an Excel workbook, in a child process. Its rows are those of the sheet's CSV export."""

import itertools
import resource
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from tunery.datasets.containers import child_process, other_formats, tables
from tunery.datasets.containers.cell_text import cell_text
from tunery.datasets.containers.tables import Header, Outline, PromptColumns
from tunery.datasets.records import RecordError, Records, upload_with

MAX_UNPACKED_BYTES = 256 * 1024**2
# A workbook unpacks to about ten times its size. One that unpacks to far more is refused, unless it is small.
MAX_RATIO = 100
SMALL_BYTES = 16 * 1024**2
MAX_CPU_SECONDS = 300
MAX_SHEET_ROWS = 1_048_576  # Excel's own limit
_SAVE_AS_CSV = "Save the sheet as CSV."
_TOO_LARGE = f"it takes more than 1 GB or {MAX_CPU_SECONDS} seconds to read. {_SAVE_AS_CSV}"


class _Merge(NamedTuple):
    """A merged cell's first column, counted from 1, and its last row."""

    column: int
    last_row: int


def read_workbook(path: Path, prompt_columns: PromptColumns, sheet_name: str | None) -> Records:
    """Yield the rows of the named sheet, or else of the one sheet that has the prompt's column, by their numbers."""
    return child_process.read_in_child(__name__, path, _TOO_LARGE, prompt_columns=prompt_columns, sheet_name=sheet_name)


def read_outline(path: Path, prompt_columns: PromptColumns, sheet_name: str | None) -> Outline:
    options = {"prompt_columns": prompt_columns, "sheet_name": sheet_name, "outline": True}
    ((_, outline),) = child_process.read_in_child(__name__, path, _TOO_LARGE, **options)
    return Outline(**outline)


def _read(file: IO[bytes], prompt_columns: PromptColumns, sheet_name: str | None, outline: bool = False) -> Records:
    """Yield the sheet's records, or with `outline` one record that holds the workbook's `Outline`."""
    import openpyxl

    try:
        _check_archive(file)
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        if outline:
            yield 1, _outline(workbook.worksheets, prompt_columns, sheet_name)._asdict()
        else:
            yield from _records(*_choose_sheet(workbook.worksheets, prompt_columns, sheet_name))
    except (RecordError, MemoryError):
        raise
    except Exception as error:  # openpyxl raises errors of every kind for a damaged file
        raise RecordError(0, f"not a readable .xlsx workbook ({error!s:.200}). {_SAVE_AS_CSV}") from None


def _check_archive(file: IO[bytes]) -> None:
    """Refuse another kind of zip file, or a zip bomb. zipfile never unpacks more than an entry says that it holds."""
    entries = zipfile.ZipFile(file).infolist()
    other_formats.refuse_by_zip_entries(entry.filename for entry in entries)
    unpacked = sum(entry.file_size for entry in entries)
    packed = file.seek(0, 2)
    if unpacked > min(MAX_UNPACKED_BYTES, max(SMALL_BYTES, MAX_RATIO * packed)):
        raise RecordError(0, f"it unpacks to {unpacked // 2**20:,} MB, which is too much. {_SAVE_AS_CSV}")


def _outline(sheets: list[Any], prompt_columns: PromptColumns, sheet_name: str | None) -> Outline:
    """Return every sheet's name, and the columns of the sheets that might be read."""
    tops = [_top_rows(sheet) for sheet in _eligible(sheets, sheet_name)]
    found = list(filter(None, (tables.find_header(top, prompt_columns) for top in tops)))
    headers = found or map(tables.likeliest_header, tops)
    return Outline([name for header in headers for name in header.names], [sheet.title for sheet in sheets])


def _eligible(sheets: list[Any], sheet_name: str | None) -> list[Any]:
    """Return the sheets that may be read. A hidden sheet is read only if it is named."""
    if sheet_name:
        return [sheet for sheet in sheets if sheet.title.strip().casefold() == sheet_name.strip().casefold()]
    return [sheet for sheet in sheets if sheet.sheet_state == "visible"]


def _choose_sheet(sheets: list[Any], prompt_columns: PromptColumns, sheet_name: str | None) -> tuple[Any, Header]:
    """Return the sheet to read, and its header."""
    eligible = _eligible(sheets, sheet_name)
    if not eligible:
        titles = ", ".join(sheet.title for sheet in sheets)
        raise RecordError(0, f"no sheet is called {sheet_name!r:.100}. There are: {titles:.300}")
    tops = {sheet: _top_rows(sheet) for sheet in eligible}
    found = [(sheet, header) for sheet, top in tops.items() if (header := tables.find_header(top, prompt_columns))]
    if not found:
        widest = max(map(tables.likeliest_header, tops.values()), key=lambda header: sum(map(bool, header.names)))
        raise tables.no_header(widest, prompt_columns)
    if len(found) > 1:
        choices = ", or ".join(upload_with("sheet", sheet.title) for sheet, _ in found[:10])
        raise RecordError(0, f"{len(found)} sheets have the prompt's column. To choose one, {choices}.")
    tables.check_header(found[0][1])
    return found[0]


def _top_rows(sheet: Any) -> list[Header]:
    rows = itertools.islice(_rows(sheet), tables.HEADER_WITHIN_LINES)
    return [Header(number, tables.column_names(_texts(cells))) for number, cells in rows]


def _rows(sheet: Any, width: int | None = None) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # some programs record the wrong size, and openpyxl would stop at it
    return enumerate(sheet.iter_rows(max_col=width), start=1)


def _texts(cells: Any) -> list[str]:
    return ["" if cell.value is None else cell_text(cell.value, cell.number_format) for cell in cells]


def _records(sheet: Any, header: Header) -> Records:
    """Yield the rows below the header. A cell that is merged over several rows gives its text to each of them."""
    merges, uncalculated = _survey(sheet)
    merged: dict[int, tuple[int, str]] = {}  # by column, the last row of its latest merged cell, and that cell's text
    for number, cells in itertools.islice(_rows(sheet, len(header.names)), header.line, None):
        if number > MAX_SHEET_ROWS:
            raise RecordError(number, f"a sheet may have at most {MAX_SHEET_ROWS:,} rows.")
        texts = _texts(cells)
        if problems := _cell_problems(header, cells, uncalculated.get(number, [])):
            raise RecordError(number, " ".join(problems))
        for merge in merges.get(number, []):
            if merge.column <= len(texts):
                merged[merge.column] = (merge.last_row, texts[merge.column - 1])
        if not tables.holds_a_row(header, texts):
            continue
        for column, (last_row, text) in merged.items():
            if number <= last_row:
                texts[column - 1] = text
        yield number, tables.table_record(header, texts)


def _cell_problems(header: Header, cells: Any, uncalculated: list[int]) -> list[str]:
    """Return a problem for each of a row's formulas that has failed, or has no result stored."""
    problems = []
    for column, (name, cell) in enumerate(zip(header.names, cells, strict=False), start=1):
        if name and cell.data_type == "e":
            problems.append(f"{name:.100}: the cell shows the error {cell.value:.20}. Correct it, or clear it.")
        elif name and column in uncalculated:
            advice = "Open the workbook in a spreadsheet program and save it, or replace the formula with its value."
            problems.append(f"{name:.100}: the formula has never been calculated. {advice}")
    return problems


def _survey(sheet: Any) -> tuple[dict[int, list[_Merge]], dict[int, list[int]]]:
    """Return, by row, the merged cells that start there and the columns whose formulas have no result stored.

    openpyxl gives neither while it streams a sheet, and takes fifty times a sheet's size to load it whole.
    """
    from defusedxml.ElementTree import iterparse
    from openpyxl.utils import coordinate_to_tuple, range_boundaries
    from openpyxl.xml.constants import SHEET_MAIN_NS

    namespace = f"{{{SHEET_MAIN_NS}}}"
    merges = defaultdict(list)
    uncalculated = defaultdict(list)
    for _, element in iterparse(sheet._get_source()):
        tag = element.tag.removeprefix(namespace)
        if tag == "mergeCell":
            column, first_row, _, last_row = range_boundaries(element.get("ref"))
            merges[first_row].append(_Merge(column, last_row))
        elif tag == "c" and element.find(f"{namespace}f") is not None:
            # A formula whose result is empty text has the type "str".
            if not element.findtext(f"{namespace}v") and element.get("t") != "str":
                row, column = coordinate_to_tuple(element.get("r"))
                uncalculated[row].append(column)
        elif tag == "row":
            element.clear()
    return merges, uncalculated


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))
    warnings.simplefilter("ignore")  # openpyxl warns of each feature that it would lose on saving
    child_process.serve(_read)
