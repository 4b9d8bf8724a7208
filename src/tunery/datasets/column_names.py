"""Lists a dataset's columns and sheets, so that a user can say which of them make the prompt."""

from contextlib import suppress
from itertools import islice
from pathlib import Path

from tunery.datasets.containers.formats import open_records
from tunery.datasets.containers.tables import Outline
from tunery.datasets.layouts.items import unwrapped
from tunery.datasets.layouts.prompts import prompt_columns
from tunery.datasets.records import RecordError, Records
from tunery.datasets.store import MAX_COLUMNS
from tunery.schemas.datasets import Columns, Dataset
from tunery.schemas.files import FileColumns

SAMPLED_RECORDS = 50
MAX_NAME_CHARACTERS = 512  # a longer name cannot be given in `Columns`


def read_column_names(path: Path, dataset: Dataset) -> FileColumns:
    """Return the names in a table's header, or the fields of the first records. An unreadable file has none."""
    try:
        source = open_records(path, dataset, prompt_columns(dataset.columns or Columns()))
        outline = source.outline() if source.outline else Outline(_field_names(source.records), [])
    except RecordError:
        return FileColumns(names=[], sheets=[])
    return FileColumns(names=_usable(outline.names), sheets=_usable(outline.sheets))


def _field_names(records: Records) -> list[str]:
    names: list[str] = []
    with suppress(RecordError):  # the records before a bad one still have their fields
        for _, record in islice(records, SAMPLED_RECORDS):
            fields = unwrapped(record)
            if isinstance(fields, dict):
                names += islice(fields, MAX_COLUMNS)
    return names


def _usable(names: list[str]) -> list[str]:
    return [name for name in dict.fromkeys(names) if 0 < len(name) <= MAX_NAME_CHARACTERS][:MAX_COLUMNS]
