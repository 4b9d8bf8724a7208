"""Uploaded files."""

from typing import Literal

from tunery.schemas.base import Output

MAX_FILE_BYTES = 512 * 1024 * 1024


class File(Output):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str
    purpose: str
    status: str = "processed"
    columns: dict[str, str | None] | None = None
