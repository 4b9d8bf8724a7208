"""`tunery graders` and `tunery endpoints`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic_core import from_json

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
    show_list,
    show_one,
)
from tunery.schemas.audits import Audit
from tunery.schemas.grader_runs import GraderRun
from tunery.schemas.saved import Endpoint, SavedGrader
from tunery.sdk.client import Tunery
from tunery.sdk.errors import TuneryError
from tunery.sdk.helpers.progress import number

app = typer.Typer(help="Try, audit and save graders.", no_args_is_help=True)
endpoints = typer.Typer(help="Outside judges, models and services, with their keys.", no_args_is_help=True)

ANSWER_CHARACTERS = 400

_RUN: Columns[GraderRun] = {
    "Reward": lambda run: "none (the sample would be left out)" if run.reward is None else run.reward,
    "Parts": lambda run: ", ".join(f"{name} {number(score)}" for name, score in run.sub_rewards.items()) or None,
    "Reasons": lambda run: run.metadata.reasoning or None,
    "Printed": lambda run: run.metadata.output.rstrip() or None,
    "Error": lambda run: run.metadata.error,
}
_SAVED: Columns[SavedGrader] = {
    "Grader": lambda it: f"saved:{it.name}@{it.version}",
    "Type": lambda it: it.grader["type"],
    "Saved": lambda it: local_time(it.created_at),
}
_ENDPOINT: Columns[Endpoint] = {
    "Endpoint": lambda it: it.name,
    "Key": lambda it: "stored" if it.has_key else "none",
    "Input tokens": lambda it: f"{it.input_tokens:,}",
    "Output tokens": lambda it: f"{it.output_tokens:,}",
    "URL": lambda it: it.url,
}


@app.command()
def run(
    grader: options.GraderArgument,
    answer: Annotated[str, typer.Option(help="The model's answer to score.")],
    item: Annotated[str, typer.Option(help="The dataset's row, as JSON.")] = "{}",
    as_json: AsJson = False,
) -> None:
    """Score one answer on the server. Exits with 1 if the grader fails."""
    try:
        row = dict(from_json(item))
    except (ValueError, TypeError) as error:
        raise typer.BadParameter(f"not a JSON object ({error})", param_hint="--item") from None
    result = Tunery().graders.run(grader, answer, row)
    show_one(result, _RUN, as_json)
    if result.metadata.error:
        raise typer.Exit(1)


@app.command()
def validate(grader: options.GraderArgument) -> None:
    """Check a grader's form, and load its code."""
    Tunery().graders.validate(grader)
    say("The grader is valid.")


@app.command()
def audit(
    data: options.Data,
    grader: Annotated[
        str | None, typer.Argument(help=f"{options.GRADER_HELP} By default the environment's reward.")
    ] = None,
    examples: Annotated[
        Path | None, typer.Option(help='JSONL of {"row": 1, "answer": "...", "label": "good"}.')
    ] = None,
    model: Annotated[str | None, typer.Option(help="Sample this model, to see whether it gets a signal.")] = None,
    max_completion_tokens: int = 128,
    user_column: options.UserColumn = None,
    system_column: options.SystemColumn = None,
    as_json: AsJson = False,
    environment: options.EnvironmentOption = None,
    max_turns: options.MaxTurns = None,
    max_seconds: options.MaxSeconds = None,
    job: Annotated[str | None, typer.Option(help="Add this job's marks to the examples.")] = None,
    task: options.WhichTask = None,
) -> None:
    """Look for loopholes before training finds them. Exits with 6 if the grader does not pass."""
    found = Tunery().graders.audit(
        grader,
        data,
        examples=_examples(examples) if examples else None,
        job=job,
        task=task,
        model=model,
        environment=options.environment(environment, max_turns, max_seconds),
        max_completion_tokens=max_completion_tokens,
        columns=options.columns(user_column, system_column),
    )
    (print_json if as_json else _show_audit)(found)
    if not (found.passed and found.conclusive):
        raise typer.Exit(6)


@app.command()
def save(name: str, grader: options.GraderArgument, as_json: AsJson = False) -> None:
    """Save a grader as the next version of a name."""
    show_one(Tunery().graders.save(name, grader), _SAVED, as_json)


@app.command("list")
def list_graders(limit: Limit = 100, as_json: AsJson = False) -> None:
    """List the latest version of each saved grader."""
    show_list(Tunery().graders.list(limit), _SAVED, as_json, "No graders yet. Save one with: tunery graders save")


@app.command()
def history(name: str, limit: Limit = 20, as_json: AsJson = False) -> None:
    """List a grader's versions, newest first."""
    show_list(Tunery().graders.history(name, limit), _SAVED, as_json, "")


@app.command()
def get(name: str, version: int | None = None) -> None:
    """Print a saved grader as JSON, which can be edited and saved again."""
    print(json.dumps(Tunery().graders.get(name, version).grader, indent=2))


@app.command()
def delete(name: str, as_json: AsJson = False) -> None:
    """Delete every version of a grader. Jobs keep their own copies."""
    show_one(Tunery().graders.delete(name), DELETED, as_json)


@endpoints.command("set")
def set_endpoint(
    name: str,
    url: str,
    key_variable: Annotated[str | None, typer.Option(help="The environment variable that holds its key.")] = None,
    as_json: AsJson = False,
) -> None:
    """Save an address that the operator allows. Its key is stored encrypted, and never shown."""
    if key_variable and not os.environ.get(key_variable):
        raise typer.BadParameter("no variable of that name is set", param_hint="--key-variable")
    show_one(Tunery().endpoints.set(name, url, api_key=os.environ.get(key_variable or "")), _ENDPOINT, as_json)


@endpoints.command("list")
def list_endpoints(as_json: AsJson = False) -> None:
    """List endpoints, with the tokens used at each."""
    show_list(Tunery().endpoints.list(), _ENDPOINT, as_json, "No endpoints yet. Save one with: tunery endpoints set")


@endpoints.command("delete")
def delete_endpoint(name: str, as_json: AsJson = False) -> None:
    """Delete an endpoint and its key."""
    show_one(Tunery().endpoints.delete(name), DELETED, as_json)


def _examples(path: Path) -> list[Any]:
    found = []
    for line, text in enumerate(options.read_text(path).split("\n"), start=1):
        try:
            found += [json.loads(text.strip())] if text.strip() else []
        except (ValueError, RecursionError) as error:
            raise TuneryError(
                f"{path}, line {line}: not valid JSON ({error}). Write one object on each line."
            ) from None
    return found


def _show_audit(found: Audit) -> None:
    for finding in found.findings:
        say(
            f"{finding.kind.replace('_', '-').capitalize()}: {finding.message}",
            "yellow" if finding.kind == "warning" else "red",
        )
        for call in finding.calls:
            say_field("Call", f"{call.name} {json.dumps(call.arguments, ensure_ascii=False)}")
        texts = {
            "Prompt": (finding.prompt, None),
            "Answer": (finding.answer, finding.score),
            "Right": (finding.right_answer, finding.right_score),
        }
        for label, (text, score) in texts.items():
            if text is not None:
                shown = repr(text[:ANSWER_CHARACTERS]) + "..." * (len(text) > ANSWER_CHARACTERS)
                say_field(label, shown + ("" if score is None else f" scores {number(score)}"))
        print()
    source = f", with right answers from {found.right_answers}" if found.right_answers else ""
    result = (
        "Failed"
        if not found.passed
        else "Passed"
        if found.conclusive
        else "Inconclusive: no answer scored above another"
    )
    say(f"{result}, on {found.rows} rows{source}.", "bold")
