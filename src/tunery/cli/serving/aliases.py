"""`tunery aliases`: stable names that can be pointed at one model and later at another."""

from typing import Annotated

import typer

from tunery.cli.options import command_group
from tunery.cli.output import DELETED, AsJson, Columns, Limit, local_time, say, show_list, show_one
from tunery.schemas.aliases import Alias
from tunery.sdk.client import Tunery
from tunery.sdk.errors import APIError, UnreachableError

app = command_group("Give models stable names, try a new model as a canary, and roll back.")

ExpectedVersion = Annotated[
    int | None, typer.Option(min=0, help="Change the alias only if it is at this version. 0 means that it must be new.")
]

_ALIAS: Columns[Alias] = {
    "Alias": lambda alias: alias.name,
    "Version": lambda alias: alias.version,
    "Since": lambda alias: local_time(alias.created_at),
    "Model": lambda alias: alias.model,
    "Canary": lambda alias: f"{100 * alias.canary.weight:g}% to {alias.canary.model}" if alias.canary else None,
    "Changed by": lambda alias: alias.changed_by,
}


@app.command("set")
def set_alias(
    name: str,
    model: str,
    canary: Annotated[str | None, typer.Option(help="Send a share of the requests to this model.")] = None,
    canary_weight: Annotated[float, typer.Option(help="Set the canary's share, between 0 and 1.")] = 0.1,
    as_json: AsJson = False,
    keep_canary: Annotated[
        bool, typer.Option("--keep-canary", help="Keep the alias's canary, which is otherwise removed.")
    ] = False,
    expected_version: ExpectedVersion = None,
) -> None:
    """Point an alias at a model."""
    alias = Tunery().aliases.set(
        name,
        model,
        canary=canary,
        canary_weight=canary_weight,
        keep_canary=keep_canary,
        expected_version=expected_version,
    )
    show_one(alias, _ALIAS, as_json)
    if removed := alias.removed_canary:
        command = f"tunery aliases set {name} {model} --canary {removed.model} --canary-weight {removed.weight}"
        say(f"This removed the canary {removed.model}. To bring it back, run: {command}", "yellow", stderr=True)


@app.command("list")
def list_aliases(limit: Limit = 100, as_json: AsJson = False) -> None:
    """List aliases, most recently changed first."""
    show_list(Tunery().aliases.list(limit), _ALIAS, as_json, "No aliases yet. Make one with: tunery aliases set")


@app.command()
def history(name: str, limit: Limit = 20, as_json: AsJson = False) -> None:
    """List an alias's versions, newest first."""
    show_list(Tunery().aliases.history(name, limit), _ALIAS, as_json, "")


@app.command()
def rollback(name: str, as_json: AsJson = False, expected_version: ExpectedVersion = None) -> None:
    """Undo an alias's latest change. Run this again to go further back."""
    client = Tunery()
    version = client.aliases.get(name).version if expected_version is None else expected_version
    try:
        alias = client.aliases.rollback(name, expected_version=version)
    except (APIError, UnreachableError, KeyboardInterrupt) as error:
        if not isinstance(error, APIError) or error.status >= 500:
            command = f"tunery aliases rollback {name} --expected-version {version}"
            say(f"The rollback may have been done. To retry without going back twice, run: {command}", stderr=True)
        raise
    show_one(alias, _ALIAS, as_json)


@app.command()
def delete(name: str, as_json: AsJson = False, expected_version: ExpectedVersion = None) -> None:
    """Delete an alias and its history. The models that it pointed at stay."""
    show_one(Tunery().aliases.delete(name, expected_version=expected_version), DELETED, as_json)
