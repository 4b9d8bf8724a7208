"""Uploaded dataset files, previews and checks of their rows, and what uses them."""

from typing import Any, Literal

from pydantic import Field

from tunery.schemas.base import Input, Output
from tunery.schemas.datasets import Columns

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
    rows: int | None = Field(
        None,
        exclude_if=lambda rows: rows is None,
        description="The number of rows. Set only when a file has just been made from traffic.",
    )
    left_out: dict[str, int] | None = Field(
        None,
        exclude_if=lambda counts: counts is None,
        description="Set with `rows`: how many of the matching completions were left out, by reason.",
    )


class PreviewRow(Output):
    line: int = Field(description="The row's line in the file, or its position if the file's format has no lines.")
    unit: str = Field("line", description="What `line` counts: `line`, or `row` if the file's format has no lines.")
    item: dict[str, Any] = Field(description="The row, as a grader receives it.")


class FileUpdate(Input):
    columns: Columns | None = Field(description="These replace all of the file's columns. Null removes them.")


class FileCheck(Output):
    """The result of reading a whole file, every row of which a job would accept."""

    object: Literal["file.check"] = "file.check"
    rows: int


class FileColumns(Output):
    """The names that a file's `columns` can give. There are none if its format cannot be read."""

    object: Literal["file.columns"] = "file.columns"
    names: list[str] = Field(description="The names in the header, or the fields of the first rows.")
    sheets: list[str] = Field(description="A workbook's sheets.")


class FileUse(Output):
    """A job, an evaluation or a schedule that names a file."""

    id: str
    object: Literal["file.use"] = "file.use"
    kind: Literal["job", "evaluation", "schedule"]
    name: str | None = Field(description="A job's suffix, or a schedule's alias.")
    status: str
    created_at: int
    needs_file: bool = Field(description="Whether it keeps the file from being deleted.")
