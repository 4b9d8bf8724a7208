"""How commands print: tables for people, JSON for programs."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Annotated, TypeVar

import typer
from pydantic import BaseModel
from rich import box
from rich.console import Console
from rich.table import Table

from tunery.schemas.base import Deleted
from tunery.schemas.usage import Usage, UsageLine
from tunery.sdk.helpers.progress import plain

Item = TypeVar("Item", bound=BaseModel)
# Maps each heading to the function that gives an item's value under that heading.
Columns = Mapping[str, Callable[[Item], object]]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Limit = Annotated[int, typer.Option(min=1, help="List at most this many.")]
DELETED: Columns[Deleted] = {"Deleted": lambda deleted: deleted.id}


def say(text: object, style: str = "", stderr: bool = False) -> None:
    """Print text without interpreting any markup or control characters in it."""
    Console(stderr=stderr).print(plain(text, style), soft_wrap=True)


def say_field(label: str, text: str, width: int = 8, style: str = "") -> None:
    """Print a label and its text. The text's later lines are indented, so that none can be mistaken for a label."""
    say(f"  {label:<{width}} " + text.strip().replace("\n", "\n" + " " * (width + 3)), style)


def print_json(value: BaseModel | Sequence[BaseModel]) -> None:
    if isinstance(value, BaseModel):
        data: object = value.model_dump(mode="json")
    else:
        data = [item.model_dump(mode="json") for item in value]
    print(json.dumps(data, indent=2))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a table. It may be wider than the terminal, because an id that is cut or wrapped cannot be copied."""
    table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(plain("" if cell is None else cell) for cell in row))
    console = Console(width=1000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def show_list(items: Sequence[Item], columns: Columns[Item], as_json: bool, if_empty: str) -> None:
    """Print the items as a table or as JSON. In place of an empty table, print the message `if_empty`."""
    if as_json:
        print_json(items)
    elif items:
        print_table(list(columns), [[cell(item) for cell in columns.values()] for item in items])
    else:
        say(if_empty)


def show_one(item: Item, fields: Columns[Item], as_json: bool) -> None:
    """Print one item as JSON, or as one line for each field whose value is not None."""
    if as_json:
        print_json(item)
        return
    width = max(map(len, fields)) + 2
    for name, field in fields.items():
        if (value := field(item)) is not None:
            say(f"{name + ':':<{width}}{value}")


def show_usage(usage: Usage) -> None:
    """Print usage as a table with a total. A grouping column is left out if it is empty in every row."""
    groupings: Columns[UsageLine] = {
        "Day": lambda line: line.day,
        "Key": lambda line: line.key_id,
        "Name": lambda line: line.key_name,
        "Job": lambda line: line.job_id,
    }
    groupings = {heading: cell for heading, cell in groupings.items() if any(map(cell, usage.data))}
    rows = [
        [
            *(cell(line) for cell in groupings.values()),
            line.model,
            line.meter,
            "" if line.meter == "adjustments" else f"{line.quantity:,}",
            dollars(line.amount_micros),
        ]
        for line in usage.data
    ]
    total = ["Total", *[""] * (len(groupings) + 2), dollars(usage.total_micros)]
    print_table([*groupings, "Model", "Meter", "Quantity", "Amount"], [*rows, total])


def show_key_totals(usage: Usage) -> None:
    """Print each key's total, from a report that is grouped by key."""
    rows = [
        [
            total.key_id or "no key",
            total.key_ends_with and f"…{total.key_ends_with}",
            total.key_name,
            dollars(total.amount_micros),
        ]
        for total in usage.key_totals
    ]
    print_table(["Key", "Secret", "Name", "Amount"], [*rows, ["Total", "", "", dollars(usage.total_micros)]])


def dollars(micros: int) -> str:
    """Format millionths of a dollar exactly, with all six decimals."""
    whole, fraction = divmod(abs(micros), 1_000_000)
    sign = "-" if micros < 0 else ""
    return f"{sign}${whole:,}.{fraction:06d}"


def local_time(seconds: int | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M:%S")
