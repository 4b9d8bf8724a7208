"""Works out a dataset file's format, and starts its reader."""

import codecs
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from tunery.datasets.containers import csv_files, json_files, other_formats, parquet, streams, xlsx
from tunery.datasets.containers.tables import Outline, PromptColumns
from tunery.datasets.records import MAX_ROW_CHARACTERS, Records, without_nested_nulls
from tunery.schemas.datasets import Columns, Dataset


class Source(NamedTuple):
    """A file's records, and what is known about them from its format."""

    records: Records
    unit: Literal["line", "row"]  # what a record's place counts
    is_table: bool = False  # whether it is a spreadsheet, whose values are all text
    outline: Callable[[], Outline] | None = None  # reads the names of a table's columns and sheets


def open_records(path: Path, dataset: Dataset, prompt_columns: PromptColumns) -> Source:
    """Start reading a file. Its first bytes decide the format, unless its name says CSV or TSV."""
    if streams.is_gzip(path):
        streams.check_gzip(path)
    with streams.open_bytes(path) as file:
        start = file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip()
    columns = dataset.columns or Columns()
    suffix = Path(dataset.filename.lower().removesuffix(".gz")).suffix
    other_formats.refuse_by_first_bytes(start, suffix)
    named_csv = suffix in (".csv", ".tsv")
    if start.startswith(b"PAR1"):
        records = parquet.read_parquet(path, columns.ignored, match_jsonl=dataset.reader_version > 1)
        if dataset.supervised and dataset.reader_version == 1:
            records = ((number, without_nested_nulls(record)) for number, record in records)
        return Source(records, "row")
    if start.startswith(b"PK\x03\x04"):
        outline = partial(xlsx.read_outline, path, prompt_columns, columns.sheet)
        return Source(xlsx.read_workbook(path, prompt_columns, columns.sheet), "row", is_table=True, outline=outline)
    if start.startswith(b"[") and not named_csv and not (suffix == ".jsonl" and _has_array_on_each_line(path)):
        return Source(json_files.read_values(path, in_array=True), "row")
    if re.match(rb"\{\s*\n", start) and not named_csv:  # as `jq` writes rows, and `to_json` with an indent
        return Source(json_files.read_values(path, in_array=False), "row")
    if not start or suffix in (".jsonl", ".json", ".ndjson") or (start.startswith(b"{") and not named_csv):
        return Source(json_files.read_lines(path), "line")
    if not named_csv:  # a damaged CSV file is better served by the number of its bad line
        other_formats.refuse_binary(start)
    tabs = suffix == ".tsv"
    outline = partial(csv_files.read_outline, path, prompt_columns, tabs)
    return Source(csv_files.read_delimited(path, prompt_columns, tabs), "line", is_table=True, outline=outline)


def _has_array_on_each_line(path: Path) -> bool:
    """Return whether a file that starts with a bracket is JSONL, as a log of [request, response] pairs is."""
    with streams.open_bytes(path) as file:
        return file.readline(MAX_ROW_CHARACTERS).rstrip().endswith(b"]") and file.read(64).lstrip().startswith(b"[")
