"""How commands print: tables for people, JSON for programs."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Annotated, Any, TypeVar

import typer
from pydantic import BaseModel
from rich import box
from rich.console import Console
from rich.table import Table

from tunery.schemas.base import Deleted
from tunery.schemas.usage import Usage, UsageLine
from tunery.sdk.helpers.progress import plain

Item = TypeVar("Item", bound=BaseModel)
Columns = Mapping[str, Callable[[Item], object]]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Limit = Annotated[int, typer.Option(min=1, help="The most to list.")]
DELETED: Columns[Deleted] = {"Deleted": lambda deleted: deleted.id}


def say(text: object, style: str = "", stderr: bool = False) -> None:
    Console(stderr=stderr).print(plain(text, style), soft_wrap=True)


def say_field(label: str, text: str, width: int = 8, style: str = "") -> None:
    """The text's later lines are indented under its first, so none of them can pass for a label."""
    say(f"  {label:<{width}} " + text.strip().replace("\n", "\n" + " " * (width + 3)), style)


def transcript(turns: Sequence[Mapping[str, Any]]) -> str:
    """An episode, with → before each call and ← before each result."""
    lines = []
    for turn in turns:
        functions = [call["function"] for call in turn.get("tool_calls", [])]
        if turn["content"] or not functions:
            lines.append("← " * (turn["role"] == "tool") + (turn["content"] or "(empty)").replace("\n", "\n  "))
        lines += [f"→ {function['name']} {function['arguments']}" for function in functions]
    return "\n".join(lines)


def print_json(value: BaseModel | Sequence[BaseModel]) -> None:
    data = value.model_dump(mode="json") if isinstance(value, BaseModel) else [v.model_dump(mode="json") for v in value]
    print(json.dumps(data, indent=2))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """A table wider than the terminal runs over, because an id that is cut or folded cannot be copied."""
    table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(plain("" if cell is None else cell) for cell in row))
    console = Console(width=1000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def show_list(items: Sequence[Item], columns: Columns[Item], as_json: bool, if_empty: str) -> None:
    if as_json:
        print_json(items)
    elif items:
        print_table(list(columns), [[cell(item) for cell in columns.values()] for item in items])
    else:
        say(if_empty)


def show_one(item: Item, fields: Columns[Item], as_json: bool) -> None:
    if as_json:
        print_json(item)
        return
    for name, field in fields.items():
        if (value := field(item)) is not None:
            say(f"{name + ':':<{max(map(len, fields)) + 2}}{value}")


def show_usage(usage: Usage) -> None:
    """A column that is empty throughout is left out."""
    extra: Columns[UsageLine] = {
        "Day": lambda line: line.day,
        "Key": lambda line: line.key_id,
        "Name": lambda line: line.key_name,
        "Job": lambda line: line.job_id,
    }
    extra = {heading: cell for heading, cell in extra.items() if any(map(cell, usage.data))}
    rows = [
        [
            *(cell(line) for cell in extra.values()),
            line.model,
            line.meter,
            f"{line.quantity:,}" * (line.meter != "adjustments"),
            dollars(line.amount_micros),
        ]
        for line in usage.data
    ]
    total = ["Total", *[""] * (len(extra) + 2), dollars(usage.total_micros)]
    print_table([*extra, "Model", "Meter", "Quantity", "Amount"], [*rows, total])


def dollars(micros: int) -> str:
    return f"{'-' * (micros < 0)}${abs(micros) // 1_000_000:,}.{abs(micros) % 1_000_000:06d}"


def local_time(seconds: int | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M:%S")
