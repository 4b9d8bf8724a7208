"""`tunery storage`: what an account stores, against its quota."""

from typing import Annotated

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from tunery.cli.options import command_group
from tunery.cli.output import (
    DELETED,
    AsJson,
    Columns,
    Limit,
    local_time,
    print_json,
    print_table,
    say,
    show_list,
    show_one,
)
from tunery.schemas.storage import ListedKind, Storage, StoredItem, in_bytes
from tunery.sdk.client import Tunery

app = command_group("See what you store, and find what to delete.")

_ITEM: Columns[StoredItem] = {
    "Id": lambda item: item.id,
    "Size": lambda item: in_bytes(item.bytes),
    "Created": lambda item: local_time(item.created_at),
    "Name": lambda item: item.name,
}


@app.command("show")
def show(as_json: AsJson = False) -> None:
    """Show what you store, by kind, against your quota."""
    show_storage(Tunery().storage.get(), as_json)


@app.command("largest")
def list_largest(
    kind: Annotated[ListedKind, typer.Argument(help="Choose the kind of object.")],
    limit: Limit = 20,
    as_json: AsJson = False,
) -> None:
    """List your largest objects of one kind."""
    show_list(Tunery().storage.largest(kind, limit), _ITEM, as_json, f"No {kind}.")


@app.command("delete-bundle")
def delete_bundle(bundle_id: str, as_json: AsJson = False) -> None:
    """Delete the uploaded folder of a grader or an environment."""
    show_one(Tunery().storage.delete_bundle(bundle_id), DELETED, as_json)


def show_storage(storage: Storage, as_json: bool) -> None:
    if as_json:
        print_json(storage)
        return
    rows = [
        [line.kind, in_bytes(line.bytes), None if line.objects is None else f"{line.objects:,}"]
        for line in storage.kinds
    ]
    if storage.uploading_bytes:
        rows.append(["uploads in progress", in_bytes(storage.uploading_bytes), None])
    rows.append(["Total", in_bytes(storage.used_bytes + storage.uploading_bytes), f"{storage.objects:,}"])
    rows.append(["Quota", in_bytes(storage.quota_bytes), f"{storage.max_objects:,}"])
    print_table(["Kind", "Size", "Objects"], rows)
    if storage.blocked:
        say(storage.blocked, "yellow")


def parse_size(text: str) -> int:
    """Parse a size such as `100GB`. A number alone is refused, since it could be meant in any unit."""
    try:
        if text == "0" or text.upper().endswith("B"):
            return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        pass
    raise typer.BadParameter(f"write a size as in 500MB or 100GB, not {text!r}")
