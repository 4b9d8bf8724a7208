"""Shows a file's first rows as a job would read them."""

from itertools import islice

from tunery.core.scope import get_owned
from tunery.core.scratch import ScratchFolders
from tunery.datasets.rows import read_rows
from tunery.files.tables import FileRow
from tunery.schemas.base import Page
from tunery.schemas.files import PreviewRow

PREVIEW_ROWS = 5


def preview_file(scratch: ScratchFolders, tenant_id: str, file_id: str, supervised: bool) -> Page[PreviewRow]:
    with scratch.platform.db.read() as session:
        file = get_owned(session, FileRow, tenant_id, file_id)
    dataset = file.dataset_for(supervised)
    with scratch.borrow() as folder:
        path = scratch.download(file.blob_key, folder / "file")
        rows = list(islice(read_rows(path, "file", dataset), PREVIEW_ROWS + 1))  # the extra row shows if there are more
    return Page.of([PreviewRow(line=row.line, item=row.item) for row in rows[:PREVIEW_ROWS]], len(rows) > PREVIEW_ROWS)
