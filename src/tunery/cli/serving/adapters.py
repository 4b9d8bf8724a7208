"""`tunery adapters`: list, import, download and delete the LoRA weights behind fine-tuned models."""

from pathlib import Path
from typing import Annotated

import typer

from tunery.cli.options import AdapterName, command_group
from tunery.cli.output import DELETED, AsJson, Columns, Limit, say, show_list, show_one
from tunery.schemas.models import Adapter
from tunery.sdk.client import Tunery

app = command_group("Manage adapters, which are the LoRA weights behind your models.")

_ADAPTER: Columns[Adapter] = {
    "Adapter": lambda adapter: adapter.id,
    "Rank": lambda adapter: adapter.rank,
    "Bytes": lambda adapter: f"{adapter.bytes:,}",
    "Model": lambda adapter: adapter.model,
}


@app.command("list")
def list_adapters(limit: Limit = 100, as_json: AsJson = False) -> None:
    """List adapters, newest first."""
    show_list(Tunery().adapters.list(limit), _ADAPTER, as_json, "No adapters yet. Train one with: tunery jobs create")


@app.command("upload")
def upload_adapter(
    base_model: str,
    folder: Annotated[Path, typer.Argument(help="Give a folder that PEFT saved.")],
    as_json: AsJson = False,
    thinking: Annotated[
        bool, typer.Option("--thinking", help="The adapter was trained to reason before it answers.")
    ] = False,
) -> None:
    """Import a LoRA adapter that was trained elsewhere."""
    adapter = Tunery().adapters.upload(base_model, folder, thinking=thinking)
    show_one(adapter, _ADAPTER, as_json)
    if adapter.notes and not as_json:
        say("\n" + "\n".join(adapter.notes))


@app.command("delete")
def delete_adapter(adapter_id: str, as_json: AsJson = False) -> None:
    """Delete an adapter. Its model's name stops working."""
    show_one(Tunery().adapters.delete(adapter_id), DELETED, as_json)


@app.command("download")
def download_adapter(adapter: AdapterName, folder: Path) -> None:
    """Save an adapter as a folder that PEFT loads."""
    say(f"Saved to {Tunery().adapters.download(adapter, folder)}")
