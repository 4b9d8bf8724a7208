"""`tunery files`: upload, preview, check, list and delete datasets."""

import json
from pathlib import Path
from typing import Annotated

import typer

from tunery.cli import options
from tunery.cli.output import (
    DELETED,
    AsJson,
    Columns,
    Limit,
    local_time,
    print_json,
    say,
    say_field,
    show_list,
    show_one,
)
from tunery.schemas.files import File, FileCheck, FileColumns, FileUse, PreviewRow
from tunery.sdk.client import Tunery

app = options.command_group("Upload and manage datasets.")

_LABEL_WIDTH = 16
_FILE: Columns[File] = {
    "File": lambda file: file.id,
    "Bytes": lambda file: f"{file.bytes:,}",
    "Created": lambda file: local_time(file.created_at),
    "Name": lambda file: file.filename,
}
_CHECK: Columns[FileCheck] = {"Rows": lambda check: f"{check.rows:,}"}
_NAMES: Columns[FileColumns] = {
    "Columns": lambda found: ", ".join(found.names),
    "Sheets": lambda found: ", ".join(found.sheets),
}
_USE: Columns[FileUse] = {
    "Used by": lambda use: use.id,
    "Kind": lambda use: use.kind,
    "Name": lambda use: use.name or "",
    "Status": lambda use: use.status,
    "Needs the file": lambda use: "yes" if use.needs_file else "no",
}


@app.command("upload")
def upload_file(
    path: Path,
    as_json: AsJson = False,
    user_column: options.UserColumn = None,
    system_column: options.SystemColumn = None,
    assistant_column: options.AssistantColumn = None,
    prompt_template: options.PromptTemplate = None,
    column_options: options.ColumnOptions = None,
) -> None:
    """Upload a JSONL, JSON, CSV, TSV, .xlsx or Parquet file, which may be compressed with gzip."""
    columns = options.columns(user_column, system_column, assistant_column, prompt_template, column_options)
    show_one(Tunery().files.upload(path, columns=columns), _FILE, as_json)


@app.command("preview")
def preview_file(
    data: Annotated[str, typer.Argument(help=options.DATA_HELP)],
    supervised: Annotated[bool, typer.Option(help="Read the rows as a supervised job does.")] = False,
    as_json: AsJson = False,
    user_column: options.UserColumn = None,
    system_column: options.SystemColumn = None,
    assistant_column: options.AssistantColumn = None,
    prompt_template: options.PromptTemplate = None,
    column_options: options.ColumnOptions = None,
) -> None:
    """Show a dataset's first rows as a job would read them."""
    columns = options.columns(user_column, system_column, assistant_column, prompt_template, column_options)
    rows = Tunery().files.preview(data, columns=columns, supervised=supervised)
    if as_json:
        print_json(rows)
        return
    for row in rows:
        _show_row(row)


def _show_row(row: PreviewRow) -> None:
    """Print a row's messages, and then its other fields."""
    say(f"{row.unit.capitalize()} {row.line}", "bold")
    for message in row.item["messages"]:
        said = [message.get(name) for name in ("content", "tool_calls", "function_call")]
        say_field(message["role"], "\n".join(_as_text(part) for part in said if part), _LABEL_WIDTH)
    for name, value in row.item.items():
        if name != "messages" and value is not None:
            text = _as_text(value)
            say_field(f"item.{name}", text if len(text) <= 200 else f"{text[:200]}...", _LABEL_WIDTH, "dim")


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@app.command("check")
def check_file(
    data: Annotated[str, typer.Argument(help=options.DATA_HELP)],
    supervised: Annotated[bool, typer.Option(help="Read the rows as a supervised job does.")] = False,
    validation: Annotated[bool, typer.Option(help="Apply the limit on a validation file's rows.")] = False,
    as_json: AsJson = False,
    user_column: options.UserColumn = None,
    system_column: options.SystemColumn = None,
    assistant_column: options.AssistantColumn = None,
    prompt_template: options.PromptTemplate = None,
    column_options: options.ColumnOptions = None,
) -> None:
    """Read all of a dataset's rows as a job would, and count them or name the first bad one."""
    columns = options.columns(user_column, system_column, assistant_column, prompt_template, column_options)
    show_one(Tunery().files.check(data, columns=columns, supervised=supervised, validation=validation), _CHECK, as_json)


@app.command("columns")
def list_columns(file_id: str, as_json: AsJson = False) -> None:
    """Show the names of an uploaded file's columns and sheets."""
    show_one(Tunery().files.columns(file_id), _NAMES, as_json)


@app.command("update")
def update_file(
    file_id: str,
    as_json: AsJson = False,
    user_column: options.UserColumn = None,
    system_column: options.SystemColumn = None,
    assistant_column: options.AssistantColumn = None,
    prompt_template: options.PromptTemplate = None,
    column_options: options.ColumnOptions = None,
) -> None:
    """Replace the columns of a file that no job, evaluation or schedule has used."""
    columns = options.columns(user_column, system_column, assistant_column, prompt_template, column_options)
    show_one(Tunery().files.update(file_id, columns=columns), _FILE, as_json)


@app.command("uses")
def list_uses(file_id: str, as_json: AsJson = False) -> None:
    """List the jobs, evaluations and schedules that name a file."""
    show_list(Tunery().files.uses(file_id), _USE, as_json, "Nothing uses this file.")


@app.command("list")
def list_files(limit: Limit = 100, as_json: AsJson = False) -> None:
    """List files, newest first."""
    show_list(Tunery().files.list(limit), _FILE, as_json, "No files yet. Add one with: tunery files upload")


@app.command("delete")
def delete_file(file_id: str, as_json: AsJson = False) -> None:
    """Delete a file."""
    show_one(Tunery().files.delete(file_id), DELETED, as_json)
