"""`tunery traffic`."""

from datetime import datetime
from typing import Annotated, Any, cast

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
    show_one,
    transcript,
)
from tunery.schemas.jobs import MethodType
from tunery.schemas.traffic import StoredCompletion, TrafficSettings
from tunery.sdk.client import Tunery
from tunery.sdk.traffic import Feedback, Filter

app = typer.Typer(
    help="Store chat completions, give feedback on them, and turn them into datasets.", no_args_is_help=True
)

Where = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=VALUE",
        help="model, since, until, min_score, max_score, has_feedback, has_correction or metadata.KEY. Repeatable.",
    ),
]
_SETTINGS: Columns[TrafficSettings] = {
    "Storing": lambda it: "on" if it.enabled else "off",
    "Kept for": lambda it: f"{it.retention_days:g} days",
}


def parse_filter(where: list[str] | None) -> Filter:
    """The server reads numbers and flags from their text."""
    given: dict[str, Any] = {name.strip(): value for name, value in options.pairs(where, "--where").items()}
    pairs = {name.removeprefix("metadata."): given.pop(name) for name in list(given) if name.startswith("metadata.")}
    if unknown := given.keys() - (Filter.__optional_keys__ - {"metadata"}):
        raise typer.BadParameter(f"{min(unknown)!r} is not something to filter by", param_hint="--where")
    for name in given.keys() & {"since", "until"}:
        try:
            given[name] = datetime.fromisoformat(given[name]).timestamp()
        except ValueError:
            raise typer.BadParameter(
                f"write {name} as in 2026-03-01 or 2026-03-01T09:30", param_hint="--where"
            ) from None
    return cast(Filter, given | {"metadata": pairs})


@app.command()
def enable(
    retention_days: Annotated[float | None, typer.Option(show_default="as it is, at first 30")] = None,
    as_json: AsJson = False,
) -> None:
    """Store this account's chat completions from now on, those of its customers' keys too."""
    show_one(Tunery().traffic.configure(enabled=True, retention_days=retention_days), _SETTINGS, as_json)


@app.command()
def disable(as_json: AsJson = False) -> None:
    """Store no more. Those that are stored stay until they expire or are deleted."""
    show_one(Tunery().traffic.configure(enabled=False), _SETTINGS, as_json)


@app.command()
def status(as_json: AsJson = False) -> None:
    """Show whether completions are stored, and for how long."""
    show_one(Tunery().traffic.settings(), _SETTINGS, as_json)


@app.command("list")
def list_traffic(where: Where = None, limit: Limit = 10, as_json: AsJson = False) -> None:
    """Read stored completions, newest first."""
    found = Tunery().traffic.list(limit, **parse_filter(where))
    if as_json:
        print_json(found)
        return
    for each in found:
        _show(each)
    if not found:
        say("No stored completion matches.")


@app.command()
def feedback(
    completion_id: str,
    score: float | None = None,
    correction: Annotated[str | None, typer.Option(help="What the answer should have been.")] = None,
    field: Annotated[list[str] | None, typer.Option(metavar="NAME=TEXT", help="For a grader to read.")] = None,
    as_json: AsJson = False,
) -> None:
    """Give feedback on a completion. What is left out stays as it is."""
    given = {"score": score, "correction": correction, "fields": options.pairs(field, "--field") or None}
    changes = cast(Feedback, {name: value for name, value in given.items() if value is not None})
    (print_json if as_json else _show)(Tunery().traffic.feedback(completion_id, **changes))


@app.command()
def dataset(
    where: Where = None,
    method: Annotated[MethodType, typer.Option(help="The kind of job that it is for.")] = "supervised",
    limit: Annotated[int, typer.Option(help="The latest so many are read.")] = 10_000,
    as_json: AsJson = False,
) -> None:
    """Make a file from the completions that match, to give to a job as --data."""
    made = Tunery().traffic.dataset(method=method, limit=limit, **parse_filter(where))
    show_one(made, {"File": lambda it: it.id, "Bytes": lambda it: f"{it.bytes:,}"}, as_json)


@app.command()
def delete(
    completion_id: Annotated[str | None, typer.Argument()] = None,
    where: Where = None,
    everything: Annotated[bool, typer.Option("--everything")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete one completion, or all that match."""
    if completion_id:
        show_one(Tunery().traffic.delete(completion_id), DELETED, as_json)
    else:
        gone = Tunery().traffic.delete_matching(everything=everything, **parse_filter(where))
        show_one(gone, {"Deleted": lambda it: f"{it.deleted:,}"}, as_json)


def _show(stored: StoredCompletion) -> None:
    say(f"{stored.id}, {local_time(stored.created_at)}, {stored.model}", "bold")
    say_field(stored.messages[-1]["role"].capitalize(), stored.messages[-1]["content"], 10, "cyan")
    say_field("Answer", transcript([stored.answer]), 10)
    for label, value in {
        "Score": stored.score,
        "Correction": stored.correction,
        "Fields": stored.fields or None,
    }.items():
        if value is not None:
            say_field(label, str(value), 10)
    print()
