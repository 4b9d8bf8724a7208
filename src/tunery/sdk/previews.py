"""The operations `client.files.preview` and `check`, which read a dataset's rows as a job would."""

from tunery.schemas.base import Page
from tunery.schemas.files import File, FileCheck, PreviewRow
from tunery.sdk.files import ColumnNames, Rows
from tunery.sdk.helpers.uploads import Uploads
from tunery.sdk.transport.plans import Plan, Request, fetch, path_of


def preview_file(
    data: Rows | File, *, columns: ColumnNames | None = None, supervised: bool = False
) -> Plan[list[PreviewRow]]:
    """Return the first five rows of an uploaded file, a path or rows, as a job would read them. Nothing is kept."""
    uploads = Uploads(columns)
    return uploads.deleted_afterwards(_preview(uploads, data, supervised))


def check_file(
    data: Rows | File, *, columns: ColumnNames | None = None, supervised: bool = False, validation: bool = False
) -> Plan[FileCheck]:
    """Count the rows of an uploaded file, a path or rows, or raise at the first that a job would refuse.

    `validation` applies the lower limit on a validation file's rows. Nothing is kept.
    """
    uploads = Uploads(columns)
    return uploads.deleted_afterwards(_check(uploads, data, {"supervised": supervised, "validation": validation}))


def _check(uploads: Uploads, data: Rows | File, query: dict[str, bool]) -> Plan[FileCheck]:
    file_id = yield from uploads.file_id(data)
    return (yield from fetch(FileCheck, Request("GET", path_of("files", file_id, "check"), query, slow=True)))


def _preview(uploads: Uploads, data: Rows | File, supervised: bool) -> Plan[list[PreviewRow]]:
    file_id = yield from uploads.file_id(data)
    request = Request("GET", path_of("files", file_id, "preview"), {"supervised": supervised}, slow=True)
    page = yield from fetch(Page[PreviewRow], request)
    return page.data
