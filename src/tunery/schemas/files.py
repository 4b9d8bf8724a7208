"""Uploaded dataset files, and previews of their rows."""

from typing import Any, Literal

from pydantic import Field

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


class PreviewRow(Output):
    line: int = Field(description="The row's line in the file, or its position if the file's format has no lines.")
    item: dict[str, Any] = Field(description="The row, as a grader receives it.")
