"""The options that several commands share."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tunery.sdk.errors import TuneryError
from tunery.sdk.operations import ColumnNames

GRADER_HELP = "A Python file, script.py:first,second, a folder, a JSON file, or saved:NAME[@VERSION]."
GraderArgument = Annotated[str, typer.Argument(help=GRADER_HELP)]
GraderOption = Annotated[str, typer.Option(help=GRADER_HELP)]
RevisedGrader = Annotated[str | None, typer.Option(help=f"A revised grader. {GRADER_HELP}")]
Data = Annotated[str, typer.Option(help="A JSONL, JSON, CSV, TSV or Parquet file, or an uploaded file's id.")]
UserColumn = Annotated[str | None, typer.Option(help="The column with the user's message, if it is not `prompt`.")]
SystemColumn = Annotated[str | None, typer.Option(help="The column with a system message.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="A hyperparameter. Repeat for more.")
]
Budget = Annotated[str | None, typer.Option(metavar="DOLLARS", help="The job pauses once it has cost this much.")]
Wait = Annotated[bool, typer.Option(help="Follow it until it ends or pauses.")]

_NOT_HYPERPARAMETERS = (
    "model",
    "data",
    "grader",
    "validation",
    "suffix",
    "seed",
    "metadata",
    "evaluation_grader",
    "columns",
    "step",
    "job",
    "budget_micros",
)


def columns(user: str | None, system: str | None) -> ColumnNames | None:
    return ColumnNames(user=user or "prompt", system=system) if user or system else None


def pairs(given: Sequence[str] | None, option: str) -> dict[str, str]:
    parts = [[part.strip() for part in each.split("=", 1)] for each in given or []]
    if wrong := [each for each in parts if len(each) < 2]:
        raise typer.BadParameter(f"{wrong[0][0]!r} is not NAME=VALUE", param_hint=option)
    return {each[0]: each[1] for each in parts}


def hyperparameters(settings: Sequence[str] | None) -> dict[str, Any]:
    values = {}
    for name, text in pairs(settings, "--set").items():
        if name in _NOT_HYPERPARAMETERS:
            raise typer.BadParameter(f"{name!r} is not a hyperparameter's name in NAME=VALUE", param_hint="--set")
        try:
            values[name] = json.loads(text, parse_constant=str)
        except ValueError:
            values[name] = text
    return values


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise TuneryError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
