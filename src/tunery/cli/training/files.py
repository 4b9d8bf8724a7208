"""`tunery files`: upload, list and delete datasets."""

from pathlib import Path

from tunery.cli import options
from tunery.cli.output import DELETED, AsJson, Columns, Limit, local_time, show_list, show_one
from tunery.schemas.files import File
from tunery.sdk.client import Tunery

app = options.command_group("Upload and manage datasets.")

_FILE: Columns[File] = {
    "File": lambda file: file.id,
    "Bytes": lambda file: f"{file.bytes:,}",
    "Created": lambda file: local_time(file.created_at),
    "Name": lambda file: file.filename,
}


@app.command("upload")
def upload_file(
    path: Path,
    as_json: AsJson = False,
    user_column: options.UserColumn = None,
    system_column: options.SystemColumn = None,
    assistant_column: options.AssistantColumn = None,
) -> None:
    """Upload a JSONL, JSON, CSV, TSV or Parquet file."""
    columns = options.columns(user_column, system_column, assistant_column)
    show_one(Tunery().files.upload(path, columns=columns), _FILE, as_json)


@app.command("list")
def list_files(limit: Limit = 100, as_json: AsJson = False) -> None:
    """List files, newest first."""
    show_list(Tunery().files.list(limit), _FILE, as_json, "No files yet. Add one with: tunery files upload")


@app.command("delete")
def delete_file(file_id: str, as_json: AsJson = False) -> None:
    """Delete a file."""
    show_one(Tunery().files.delete(file_id), DELETED, as_json)
