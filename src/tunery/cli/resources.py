"""The commands for files and adapters."""

from pathlib import Path
from typing import Annotated

import typer

from tunery.cli import options
from tunery.cli.output import DELETED, AsJson, Columns, Limit, local_time, say, show_list, show_one
from tunery.schemas.files import File
from tunery.schemas.models import Adapter
from tunery.sdk.client import Tunery

files = typer.Typer(help="Upload and manage datasets.", no_args_is_help=True)
adapters = typer.Typer(help="The weights behind your models.", no_args_is_help=True)

_FILE: Columns[File] = {
    "File": lambda file: file.id,
    "Bytes": lambda file: f"{file.bytes:,}",
    "Created": lambda file: local_time(file.created_at),
    "Name": lambda file: file.filename,
}
_ADAPTER: Columns[Adapter] = {
    "Adapter": lambda adapter: adapter.id,
    "Rank": lambda adapter: adapter.rank,
    "Bytes": lambda adapter: f"{adapter.bytes:,}",
    "Model": lambda adapter: adapter.model,
}


@files.command("upload")
def upload_file(
    path: Path,
    as_json: AsJson = False,
    user_column: options.UserColumn = None,
    system_column: options.SystemColumn = None,
    assistant_column: options.AssistantColumn = None,
) -> None:
    """Upload a JSONL, JSON, CSV, TSV or Parquet file."""
    show_one(
        Tunery().files.upload(path, columns=options.columns(user_column, system_column, assistant_column)),
        _FILE,
        as_json,
    )


@files.command("list")
def list_files(limit: Limit = 100, as_json: AsJson = False) -> None:
    """List files, newest first."""
    show_list(Tunery().files.list(limit), _FILE, as_json, "No files yet. Add one with: tunery files upload")


@files.command("delete")
def delete_file(file_id: str, as_json: AsJson = False) -> None:
    """Delete a file."""
    show_one(Tunery().files.delete(file_id), DELETED, as_json)


@adapters.command("list")
def list_adapters(limit: Limit = 100, as_json: AsJson = False) -> None:
    """List adapters, newest first."""
    show_list(Tunery().adapters.list(limit), _ADAPTER, as_json, "No adapters yet. Train one with: tunery jobs create")


@adapters.command("upload")
def upload_adapter(
    base_model: str,
    folder: Annotated[Path, typer.Argument(help="A folder that PEFT saved.")],
    as_json: AsJson = False,
    thinking: Annotated[bool, typer.Option("--thinking", help="It was trained to reason first.")] = False,
) -> None:
    """Import a LoRA adapter that was trained elsewhere."""
    show_one(Tunery().adapters.upload(base_model, folder, thinking=thinking), _ADAPTER, as_json)


@adapters.command("delete")
def delete_adapter(adapter_id: str, as_json: AsJson = False) -> None:
    """Delete an adapter, and with it its model's name."""
    show_one(Tunery().adapters.delete(adapter_id), DELETED, as_json)


@adapters.command("download")
def download_adapter(
    adapter: Annotated[str, typer.Argument(help="The adapter's id or its model's name.")], folder: Path
) -> None:
    """Save an adapter as a folder that PEFT loads."""
    say(f"Saved to {Tunery().adapters.download(adapter, folder)}")
