"""The operations of `client.files`. A file is an uploaded dataset."""

import io
import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal, NotRequired, TypedDict

from tunery.schemas.base import Deleted, Page
from tunery.schemas.files import MAX_FILE_BYTES, File, FileColumns, FileUse
from tunery.sdk.errors import TuneryError
from tunery.sdk.helpers.rows import Frame, is_table, write_rows
from tunery.sdk.transport.plans import Callback, Plan, Request, delete_at, fetch, fetch_all, path_of

# A dataset: the path of its file, or its rows as dicts, a `datasets.Dataset` or a pandas frame.
Rows = str | os.PathLike[str] | Iterable[Mapping[str, Any]] | Frame


class ColumnNames(TypedDict):
    """How a dataset's columns become each row's messages. `user`, `system` and `assistant` each name a column."""

    user: NotRequired[str | None]
    system: NotRequired[str | None]
    assistant: NotRequired[str | None]
    template: NotRequired[str | None]  # the user's message, such as "{{context}} {{question}}"
    ignore: NotRequired[str | list[str] | None]  # columns that only the grader reads
    sheet: NotRequired[str | None]
    suspect_rows: NotRequired[Literal["skip", "keep"] | None]


def upload_file(data: Rows, *, columns: ColumnNames | None = None) -> Plan[File]:
    """Upload a JSONL, JSON, CSV, TSV, .xlsx or Parquet file, or rows: dicts, a pandas frame or a Dataset."""
    name, content = yield from _open_rows(data)
    with content:
        if content.seek(0, io.SEEK_END) > MAX_FILE_BYTES:
            raise TuneryError(f"{name} is larger than the limit of {MAX_FILE_BYTES // 2**20} MB. Give fewer rows.")
        column_fields = {f"columns[{option}]": text for option, text in _column_texts(columns).items()}
        form = {"purpose": "fine-tune", **column_fields}
        return (
            yield from fetch(File, Request("POST", "/files", form=form, files={"file": (name, content)}, creates=True))
        )


def list_files(limit: int | None = None) -> Plan[list[File]]:
    """List your files, newest first."""
    return fetch_all(File, "/files", limit)


def get_file(file_id: str) -> Plan[File]:
    return fetch(File, Request("GET", path_of("files", file_id)))


def file_content(file_id: str) -> Plan[bytes]:
    """Return the bytes of an uploaded file."""
    return (yield Request("GET", path_of("files", file_id, "content")))


def update_file(file_id: str, *, columns: ColumnNames | None) -> Plan[File]:
    """Replace the columns of a file that no job, evaluation or schedule has used."""
    return fetch(File, Request("POST", path_of("files", file_id), json={"columns": _column_texts(columns)}))


def file_columns(file_id: str) -> Plan[FileColumns]:
    """Return the names of a file's columns and sheets."""
    return fetch(FileColumns, Request("GET", path_of("files", file_id, "columns"), slow=True))


def file_uses(file_id: str) -> Plan[list[FileUse]]:
    """List up to 100 of the jobs, evaluations and schedules that name a file. Those that still need it come first."""
    page = yield from fetch(Page[FileUse], Request("GET", path_of("files", file_id, "uses")))
    return page.data


def delete_file(file_id: str) -> Plan[Deleted]:
    return delete_at("files", file_id)


def _column_texts(columns: ColumnNames | None) -> dict[str, str]:
    return {
        option: ",".join(value) if isinstance(value, list | tuple) else str(value)
        for option, value in (columns or {}).items()
        if value
    }


def _open_rows(data: Rows) -> Plan[tuple[str, IO[bytes]]]:
    """Return a filename and an open file for the dataset. Rows in memory are written out as JSONL."""
    if isinstance(data, str | os.PathLike):
        try:
            return Path(data).name, Path(data).open("rb")
        except OSError as error:
            raise TuneryError(f"The file {os.fspath(data)!r:.200} cannot be read: {error.strerror}.") from None
    content = io.BytesIO()
    if isinstance(data, list) or is_table(data):
        write_rows(content, data)
    else:  # An iterator is the user's code, and may work only on their thread, as a sqlite3 cursor does.
        yield Callback(partial(write_rows, content), data)
    return "rows.jsonl", content
