"""The options that several commands share, and the functions that parse their values."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from pydantic_core import from_json

from tunery.schemas.job_options import TaskOptions, pick_options
from tunery.sdk.environments import Environment
from tunery.sdk.errors import TuneryError
from tunery.sdk.files import ColumnNames
from tunery.sdk.job_bodies import Task

GRADER_HELP = (
    "Give the grader as a Python file, script.py:first,second, a folder, a JSON file, or saved:NAME[@VERSION]."
)
GraderArgument = Annotated[str, typer.Argument(help=GRADER_HELP)]
GraderOption = Annotated[str, typer.Option(help=GRADER_HELP)]
RevisedGrader = Annotated[str | None, typer.Option(help=f"Switch to a revised grader. {GRADER_HELP}")]
OptionalGrader = Annotated[str | None, typer.Option(help=GRADER_HELP)]

DATA_HELP = "Give the dataset as a JSONL, JSON, CSV, TSV, .xlsx or Parquet file, or as an uploaded file's id."
Data = Annotated[str, typer.Option(help=DATA_HELP)]
OptionalData = Annotated[str | None, typer.Option(help=DATA_HELP)]
UserColumn = Annotated[str | None, typer.Option(help="Read the user's message from this column instead of `prompt`.")]
SystemColumn = Annotated[str | None, typer.Option(help="Read a system message from this column.")]
AssistantColumn = Annotated[
    str | None, typer.Option(help="Read a supervised job's answer from this column instead of `completion`.")
]
PromptTemplate = Annotated[
    str | None, typer.Option(help="Make the user's message from several columns, as in '{{context}} {{question}}'.")
]
ColumnOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--columns",
        metavar="NAME=VALUE",
        help="Say how to read the file: ignore=COLUMN,..., sheet=NAME, or suspect_rows=skip or keep. Repeat for more.",
    ),
]

ENVIRONMENT_HELP = (
    "Give the environment as a Python file, a folder with environment.py, a URL, endpoint:NAME, openenv:URL, "
    "or a JSON file."
)
EnvironmentOption = Annotated[str | None, typer.Option(help=f"Let the model call tools. {ENVIRONMENT_HELP}")]
MaxTurns = Annotated[
    int | None, typer.Option(help="Let the model reply at most this many times in an episode.", show_default="8")
]
MaxSeconds = Annotated[
    float | None, typer.Option(help="Limit the total time of an episode's tool calls.", show_default="10")
]

ResponseFormat = Annotated[
    str | None,
    typer.Option(help="Hold every answer to a JSON schema, given as a file or as JSON, or to any `json_object`."),
]

Tasks = Annotated[
    list[str] | None,
    typer.Option(
        "--task",
        metavar="'NAME data=FILE grader=GRADER ...'",
        help="Add one of the job's several tasks. "
        "A task can also set weight, validation, evaluation_grader, environment, response_format, "
        "user_column, system_column, prompt_template and columns.",
    ),
]
WhichTask = Annotated[str | None, typer.Option(help="In a job that has several tasks, choose this task.")]
TaskGraders = Annotated[
    list[str] | None,
    typer.Option("--task-grader", metavar="TASK=GRADER", help="Switch one task to a revised grader. Repeat for more."),
]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Set a hyperparameter. Repeat for more.")
]
Budget = Annotated[str | None, typer.Option(metavar="DOLLARS", help="Pause the job once it has cost this much.")]
GuardRails = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=GRADER", help="Add a grader whose score must not fall. Repeat for more."),
]
CanaryWeight = Annotated[
    float | None, typer.Option(help="Give a winning model only this share of the alias's requests, as a canary.")
]
Wait = Annotated[bool, typer.Option(help="Follow the work until it ends or pauses.")]
AdapterName = Annotated[str, typer.Argument(help="Give the adapter's id or its model's name.")]

# `--set` values are passed to the SDK as keyword arguments, so they must not collide with these other arguments.
_NOT_HYPERPARAMETERS = (
    "model",
    "data",
    "grader",
    "graders",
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


def command_group(description: str) -> typer.Typer:
    """Return a group of commands, which prints its help when it is run with no command."""
    return typer.Typer(help=description, no_args_is_help=True)


def columns(
    user: str | None,
    system: str | None,
    assistant: str | None = None,
    template: str | None = None,
    others: Sequence[str] | None = None,
) -> ColumnNames | None:
    """Return what the options about columns give, or None if none of them is set. `others` are those of --columns."""
    named = {"user": user, "system": system, "assistant": assistant, "template": template}
    given = {name: value for name, value in named.items() if value} | pairs(others, "--columns")
    if "ignore" in given:  # a refusal advises it once for each problem, so repeats add up
        given["ignore"] = ",".join(filter(None, (pairs([text], "--columns").get("ignore") for text in others or [])))
    return cast(ColumnNames, given) or None


def environment(where: str | None, max_turns: int | None, max_seconds: float | None) -> Environment | None:
    """Return the environment that --environment and its limits describe, or None if there is none."""
    if not where and (max_turns, max_seconds) != (None, None):
        raise typer.BadParameter("--max-turns and --max-seconds need an environment", param_hint="--environment")
    return Environment(where, max_turns=max_turns, max_seconds=max_seconds) if where else None


def call(text: str) -> dict[str, Any]:
    """Parse one --call option: a tool's name, and then its arguments as JSON."""
    name, _, arguments = text.strip().partition(" ")
    try:
        return {"name": name, "arguments": from_json(arguments or "{}")}
    except ValueError as error:
        raise typer.BadParameter(f"the arguments of {name} are not JSON ({error})", param_hint="--call") from None


def response_format(text: str | None) -> dict[str, Any] | None:
    """Return the JSON schema, or OpenAI's `response_format`, that --response-format gives."""
    if text in ("text", "json_object"):
        return {"type": text}
    if text is None:
        return None
    try:
        given = from_json(text if text.lstrip().startswith("{") else read_text(Path(text)), allow_inf_nan=False)
    except (OSError, ValueError) as error:
        raise typer.BadParameter(f"cannot read JSON from it: {error}", param_hint="--response-format") from None
    if not isinstance(given, dict):
        raise typer.BadParameter("a schema must be a JSON object", param_hint="--response-format")
    return given


def task(text: str) -> Task:
    """Parse the value of one --task option."""
    try:
        name, *rest = shlex.split(text)
        fields: dict[str, Any] = {field.replace("-", "_"): value for field, value in pairs(rest, "--task").items()}
        weight = float(fields.pop("weight", 1))
    except ValueError:
        raise typer.BadParameter(
            f"{text!r} is not like 'sums data=sums.jsonl grader=sums.py weight=2'", param_hint="--task"
        ) from None
    column_options = [part.removeprefix("columns=") for part in rest if part.startswith("columns=")]
    fields.pop("columns", None)
    column_names = columns(
        fields.pop("user_column", None),
        fields.pop("system_column", None),
        template=fields.pop("prompt_template", None),
        others=column_options,
    )
    schema = response_format(fields.pop("response_format", None))
    task_options = {option: _json_or_text(fields.pop(option)) for option in pick_options(fields, TaskOptions)}
    scoring_fields = fields.keys() & {"grader", "environment"}
    other_fields = fields.keys() - {"validation", "evaluation_grader", *scoring_fields}
    if other_fields != {"data"} or not scoring_fields or not math.isfinite(weight):
        others = "a weight, validation, evaluation_grader, environment and options for its columns"
        raise typer.BadParameter(
            f"{text!r} needs a name, data and a grader, and may have {others}", param_hint="--task"
        )
    return Task(name, weight=weight, columns=column_names, response_format=schema, **fields, **task_options)


def pairs(texts: Sequence[str] | None, option: str) -> dict[str, str]:
    """Parse the NAME=VALUE texts of a repeated option. `option` names it in an error message."""
    values = {}
    for text in texts or []:
        name, equals, value = text.partition("=")
        if not equals:
            raise typer.BadParameter(f"{name.strip()!r} is not NAME=VALUE", param_hint=option)
        values[name.strip()] = value.strip()
    return values


def hyperparameters(settings: Sequence[str] | None) -> dict[str, Any]:
    """Parse the --set options. A value is read as JSON if it is valid JSON, and otherwise as text."""
    values = {}
    for name, text in pairs(settings, "--set").items():
        if name in _NOT_HYPERPARAMETERS:
            raise typer.BadParameter(f"{name!r} is not a hyperparameter", param_hint="--set")
        values[name] = _json_or_text(text)
    return values


def _json_or_text(text: str) -> Any:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        return text


def read_text(path: Path) -> str:
    """Read a UTF-8 file, dropping the byte order mark that some editors add."""
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise TuneryError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
