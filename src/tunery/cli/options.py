"""The options that several commands share."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic_core import from_json

from tunery.schemas.jobs import MethodType
from tunery.sdk.environments import Environment
from tunery.sdk.errors import TuneryError
from tunery.sdk.files import ColumnNames
from tunery.sdk.job_bodies import Task

GRADER_HELP = "A Python file, script.py:first,second, a folder, a JSON file, or saved:NAME[@VERSION]."
GraderArgument = Annotated[str, typer.Argument(help=GRADER_HELP)]
GraderOption = Annotated[str, typer.Option(help=GRADER_HELP)]
RevisedGrader = Annotated[str | None, typer.Option(help=f"A revised grader. {GRADER_HELP}")]
DATA_HELP = "A JSONL, JSON, CSV, TSV or Parquet file, or an uploaded file's id."
Data = Annotated[str, typer.Option(help=DATA_HELP)]
JobData = Annotated[str | None, typer.Option(help=DATA_HELP)]
JobGrader = Annotated[str | None, typer.Option(help=GRADER_HELP)]
ENVIRONMENT_HELP = "A Python file, a folder with environment.py, a service's URL, or endpoint:NAME."
EnvironmentOption = Annotated[str | None, typer.Option(help=f"Gives the model tools. {ENVIRONMENT_HELP}")]
MaxTurns = Annotated[int | None, typer.Option(help="Times that the model may speak in an episode.", show_default="8")]
MaxSeconds = Annotated[float | None, typer.Option(help="For an episode's calls together.", show_default="10")]
Method = Annotated[MethodType, typer.Option(help="supervised learns the answers in the rows, with no grader.")]
Tasks = Annotated[
    list[str] | None,
    typer.Option(
        "--task",
        metavar="'NAME data=FILE grader=GRADER ...'",
        help="One of several. It also takes weight, validation, evaluation_grader, environment and the columns.",
    ),
]
WhichTask = Annotated[str | None, typer.Option(help="Which one, in a job of several tasks.")]
AssistantColumn = Annotated[
    str | None, typer.Option(help="The column with a supervised job's answer, if it is not `completion`.")
]
UserColumn = Annotated[str | None, typer.Option(help="The column with the user's message, if it is not `prompt`.")]
SystemColumn = Annotated[str | None, typer.Option(help="The column with a system message.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="A hyperparameter. Repeat for more.")
]
Budget = Annotated[str | None, typer.Option(metavar="DOLLARS", help="The job pauses once it has cost this much.")]
GuardRails = Annotated[list[str] | None, typer.Option(metavar="NAME=GRADER", help="A score that must not fall.")]
CanaryWeight = Annotated[float | None, typer.Option(help="A winner gets this share of the requests, not the alias.")]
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
    "method",
    "tasks",
    "task",
    "environment",
)


def columns(user: str | None, system: str | None, assistant: str | None = None) -> ColumnNames | None:
    if not (user or system or assistant):
        return None
    return ColumnNames(user=user or ("prompt" if system else None), system=system, assistant=assistant)


def environment(where: str | None, max_turns: int | None, max_seconds: float | None) -> Environment | None:
    if not where and (max_turns, max_seconds) != (None, None):
        raise typer.BadParameter("--max-turns and --max-seconds need one", param_hint="--environment")
    return Environment(where, max_turns=max_turns, max_seconds=max_seconds) if where else None


def task(text: str) -> Task:
    try:
        name, *rest = shlex.split(text)
        fields = {field.replace("-", "_"): value for field, value in pairs(rest, "--task").items()}
        weight = float(fields.pop("weight", 1))
    except ValueError:
        raise typer.BadParameter(
            f"{text!r} is not like 'sums data=sums.jsonl grader=sums.py weight=2'", param_hint="--task"
        ) from None
    named = columns(fields.pop("user_column", None), fields.pop("system_column", None))
    scoring = fields.keys() & {"grader", "environment"}
    if fields.keys() - {"validation", "evaluation_grader", *scoring} != {"data"} or not (
        scoring and math.isfinite(weight)
    ):
        others = "a weight, validation, evaluation_grader, environment, user_column and system_column"
        raise typer.BadParameter(
            f"{text!r} needs a name, data and a grader, and may have {others}", param_hint="--task"
        )
    return Task(name, weight=weight, columns=named, **fields)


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
            values[name] = from_json(text, allow_inf_nan=False)
        except ValueError:
            values[name] = text
    return values


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise TuneryError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
