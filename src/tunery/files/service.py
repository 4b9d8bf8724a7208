"""Uploads, lists, reads and deletes a tenant's files.

A file's rows are not checked at upload but when a job uses them, since only the job says what they are for.
"""

import io
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

from sqlmodel import Session

from tunery.core import idempotency
from tunery.core.blobs import content_hash
from tunery.core.errors import ApiError, in_use
from tunery.core.ids import digest, new_id
from tunery.core.leases import wake
from tunery.core.platform import Platform
from tunery.core.scope import Paging, get_owned, owned, read_page
from tunery.datasets.records import EXAMPLE
from tunery.files.tables import FileRow
from tunery.schemas.base import Deleted, Page
from tunery.schemas.datasets import READER_VERSION, Columns
from tunery.schemas.files import MAX_FILE_BYTES, File, FileUpdate

# A function that takes a tenant's id and a file's id, and names the unfinished work that needs the file.
# It is passed in because it reads jobs, which this package may not import.
FindUsers = Callable[[Session, str, str], list[str]]
# A function that takes the same, and says whether anything relies on how the file is read.
IsReliedOn = Callable[[Session, str, str], bool]


@dataclass(frozen=True)
class Upload:
    content: IO[bytes]
    filename: str
    purpose: str
    expires_after: int | None  # in seconds
    columns: Columns | None = None
    reader_version: int = READER_VERSION


def create_file(platform: Platform, tenant_id: str, upload: Upload, request_key: idempotency.RequestKey) -> File:
    """Store an upload. The content is written before the row, and is removed again if no new row is committed."""
    size = upload.content.seek(0, io.SEEK_END)
    if not size:
        raise ApiError(400, f"The file is empty. Write one row on each line, such as {EXAMPLE}", "file")
    if size > MAX_FILE_BYTES:
        raise ApiError(413, f"A file may have at most {MAX_FILE_BYTES // 2**20} MB.", "file")
    expires_at = time.time() + upload.expires_after if upload.expires_after else None
    row = FileRow(
        id=new_id("file-"),
        tenant_id=tenant_id,
        filename=upload.filename,
        purpose=upload.purpose,
        size=size,
        expires_at=expires_at,
        columns=_stored(upload.columns),
        reader_version=upload.reader_version,
        next_run_at=expires_at,
    )
    options = f"{upload.purpose} {upload.expires_after} {upload.filename}{row.columns or ''}"
    request_hash = digest(f"{content_hash(upload.content)} {options}")
    platform.blobs.put(row.blob_key, upload.content)
    committed = None
    try:
        with platform.db.write() as session:
            stored = idempotency.replay(session, FileRow, tenant_id, request_key, request_hash, row.id) or row
            session.add(stored)
        committed = stored
    finally:
        if committed is not row:  # the transaction failed, or this request repeats an earlier one
            platform.blobs.delete(row.blob_key)
    return _describe(stored)


def get_file(platform: Platform, tenant_id: str, file_id: str) -> File:
    with platform.db.read() as session:
        return _describe(get_owned(session, FileRow, tenant_id, file_id))


def open_file(platform: Platform, tenant_id: str, file_id: str) -> IO[bytes]:
    with platform.db.read() as session:
        row = get_owned(session, FileRow, tenant_id, file_id)
    return platform.blobs.open(row.blob_key)


def list_files(platform: Platform, tenant_id: str, paging: Paging, purpose: str | None) -> Page[File]:
    query = owned(FileRow, tenant_id)
    if purpose:
        query = query.where(FileRow.purpose == purpose)
    return read_page(platform.db, query, FileRow, tenant_id, paging, _describe)


def update_file(platform: Platform, tenant_id: str, file_id: str, update: FileUpdate, is_relied_on: IsReliedOn) -> File:
    """Replace a file's columns, or raise 409 if that would change the rows of a job or an evaluation."""
    with platform.db.write() as session:
        row = get_owned(session, FileRow, tenant_id, file_id)
        if (update.columns or Columns()) != (row.dataset.columns or Columns()):
            if is_relied_on(session, tenant_id, file_id):
                message = (
                    "This file keeps its columns, because a job, an evaluation or a schedule has used it. "
                    "Upload a copy with the new columns."
                )
                raise ApiError(409, message, "columns", "in_use")
            row.columns = _stored(update.columns)
            row.reader_version = READER_VERSION
    return _describe(row)


def delete_file(platform: Platform, tenant_id: str, file_id: str, find_users: FindUsers) -> Deleted:
    """Mark a file as deleted, or raise 409 if unfinished work needs it. The reconciler removes its content."""
    with platform.db.write() as session:
        row = get_owned(session, FileRow, tenant_id, file_id)
        if users := find_users(session, tenant_id, file_id):
            raise in_use(file_id, users)
        row.deleted_at = time.time()
        wake(row)
    return Deleted(id=file_id, object="file")


def _stored(columns: Columns | None) -> dict[str, str | None] | None:
    if not columns or columns == Columns():
        return None
    return columns.model_dump(exclude=set() if columns.assistant else {"assistant"})


def _describe(row: FileRow) -> File:
    return File(
        **row.model_dump(include={"id", "filename", "purpose", "columns"}),
        bytes=row.size,
        created_at=int(row.created_at),
        expires_at=int(row.expires_at) if row.expires_at else None,
    )
