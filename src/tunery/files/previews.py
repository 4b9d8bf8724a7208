"""Reads a stored file as a job would: its first rows, all of its rows, or the names of its columns."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from tunery.core.scope import get_owned
from tunery.core.scratch import ScratchFolders
from tunery.core.slow_work import paced
from tunery.datasets.column_names import read_column_names
from tunery.datasets.rows import read_rows
from tunery.files.tables import FileRow
from tunery.schemas.base import Page
from tunery.schemas.files import FileCheck, FileColumns, PreviewRow

PREVIEW_ROWS = 5


def preview_file(
    scratch: ScratchFolders, tenant_id: str, file_id: str, supervised: bool, lines: Collection[int] = ()
) -> Page[PreviewRow]:
    """Return the rows at these `lines`, or else the first rows."""
    count = len(lines) or PREVIEW_ROWS
    with _downloaded(scratch, tenant_id, file_id) as (file, path):
        all_rows = paced(read_rows(path, "file", file.dataset_for(supervised)))
        wanted = (row for row in all_rows if not lines or row.line in lines)
        rows = list(islice(wanted, count if lines else count + 1))  # the extra row shows whether there are more
    shown = [PreviewRow(line=row.line, unit=row.unit, item=row.item) for row in rows[:count]]
    return Page.of(shown, len(rows) > count)


def check_file(scratch: ScratchFolders, tenant_id: str, file_id: str, supervised: bool, validation: bool) -> FileCheck:
    """Count a file's rows, or raise at the first that a job would refuse. A validation file may have fewer."""
    with _downloaded(scratch, tenant_id, file_id) as (file, path):
        rows = read_rows(path, "validation_file" if validation else "file", file.dataset_for(supervised))
        return FileCheck(rows=sum(1 for _ in paced(rows)))


def list_columns(scratch: ScratchFolders, tenant_id: str, file_id: str) -> FileColumns:
    with _downloaded(scratch, tenant_id, file_id) as (file, path):
        return read_column_names(path, file.dataset)


@contextmanager
def _downloaded(scratch: ScratchFolders, tenant_id: str, file_id: str) -> Iterator[tuple[FileRow, Path]]:
    with scratch.platform.db.read() as session:
        file = get_owned(session, FileRow, tenant_id, file_id)
    with scratch.borrow() as folder:
        yield file, scratch.download(file.blob_key, folder / "file")
