"""`tunery graders` and `tunery endpoints`: try, audit and save graders, and the outside addresses that they call."""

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

app = options.command_group("Try, audit and save graders.")
endpoints = options.command_group("Save the addresses and keys of outside judges, models and services.")

ANSWER_CHARACTERS = 400

_RUN: Columns[GraderRun] = {
    "Reward": lambda run: "none (the sample would be left out)" if run.reward is None else run.reward,
    "Parts": lambda run: ", ".join(f"{name} {number(score)}" for name, score in run.sub_rewards.items()) or None,
    "Reasons": lambda run: run.metadata.reasoning or None,
    "Printed": lambda run: run.metadata.output.rstrip() or None,
    "Error": lambda run: run.metadata.error,
    "Warning": lambda run: "\n".join(run.metadata.warnings) or None,
}
ExpectedRevision = Annotated[
    str | None, typer.Option(help="Refuse if the endpoint's revision is another. `none` expects no such endpoint.")
]

_SAVED: Columns[SavedGrader] = {
    "Grader": lambda saved: f"saved:{saved.name}@{saved.version}",
    "Type": lambda saved: saved.grader["type"],
    "Saved": lambda saved: local_time(saved.created_at),
}
_ENDPOINT: Columns[Endpoint] = {
    "Endpoint": lambda endpoint: endpoint.name,
    "Key": lambda endpoint: "stored" if endpoint.has_key else "none",
    "Input tokens": lambda endpoint: f"{endpoint.input_tokens:,}",
    "Output tokens": lambda endpoint: f"{endpoint.output_tokens:,}",
    "URL": lambda endpoint: endpoint.url,
}


@app.command()
def run(
    grader: options.GraderArgument,
    answer: Annotated[str | None, typer.Option(help="Score this answer.")] = None,
    item: Annotated[str, typer.Option(help="Give the dataset's row that the answer is for, as JSON.")] = "{}",
    as_json: AsJson = False,
    call: Annotated[
        list[str] | None,
        typer.Option(metavar="'TOOL {JSON}'", help="Score an answer that makes this tool call. Repeat for more."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="Split and tokenise the answer as a job would if this model wrote it.")
    ] = None,
    trainer_state: Annotated[
        str, typer.Option(help="Give TRL's functions these fields of `trainer_state`, as JSON.")
    ] = "{}",
) -> None:
    """Score one answer on the server. Exits with 1 if the grader fails."""
    if answer is None and not call:
        raise typer.BadParameter("give the answer to score, or its calls with --call", param_hint="--answer")
    row = _json_object(item, "--item")
    state = _json_object(trainer_state, "--trainer-state")
    calls = list(map(options.call, call or []))
    result = Tunery().graders.run(grader, answer or "", row, tool_calls=calls, model=model, trainer_state=state)
    show_one(result, _RUN, as_json)
    if result.metadata.error:
        raise typer.Exit(1)


def _json_object(text: str, flag: str) -> dict[str, Any]:
    try:
        return dict(from_json(text))
    except (ValueError, TypeError) as error:
        raise typer.BadParameter(f"not a JSON object ({error})", param_hint=flag) from None


@app.command()
def validate(grader: options.GraderArgument) -> None:
    """Check that a grader is well formed and that its code loads."""
    Tunery().graders.validate(grader)
    say("The grader is valid.")


@app.command()
def audit(
    data: options.Data,
    grader: Annotated[
        str | None, typer.Argument(help=f"{options.GRADER_HELP} The default is the environment's own reward.")
    ] = None,
    examples: Annotated[
        Path | None,
        typer.Option(
            help='Check these labelled answers, given as JSONL such as {"row": 1, "answer": "...", "label": "good"}.'
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="Sample this model, to see whether its answers' scores differ enough to learn from."),
    ] = None,
    max_completion_tokens: int = 128,
    user_column: options.UserColumn = None,
    system_column: options.SystemColumn = None,
    prompt_template: options.PromptTemplate = None,
    column_options: options.ColumnOptions = None,
    as_json: AsJson = False,
    environment: options.EnvironmentOption = None,
    max_turns: options.MaxTurns = None,
    max_seconds: options.MaxSeconds = None,
    job: Annotated[str | None, typer.Option(help="Add the rollouts marked in this job to the examples.")] = None,
    task: options.WhichTask = None,
) -> None:
    """Look for a grader's loopholes before training finds them. Exits with 6 if the grader does not pass."""
    report = Tunery().graders.audit(
        grader,
        data,
        examples=_examples(examples) if examples else None,
        job=job,
        task=task,
        model=model,
        environment=options.environment(environment, max_turns, max_seconds),
        max_completion_tokens=max_completion_tokens,
        columns=options.columns(user_column, system_column, template=prompt_template, others=column_options),
    )
    (print_json if as_json else _show_audit)(report)
    if not (report.passed and report.conclusive):
        raise typer.Exit(6)


@app.command()
def save(
    name: str,
    grader: options.GraderArgument,
    as_json: AsJson = False,
    expected_version: Annotated[
        int | None, typer.Option(help="Refuse to save if the latest version is another. 0 expects a new name.")
    ] = None,
) -> None:
    """Save a grader as the next version of a name."""
    show_one(Tunery().graders.save(name, grader, expected_version=expected_version), _SAVED, as_json)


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
def delete(
    name: str,
    as_json: AsJson = False,
    expected_version: Annotated[
        int | None, typer.Option(help="Refuse to delete if the latest version is another.")
    ] = None,
) -> None:
    """Delete every version of a grader. Jobs keep their own copies."""
    show_one(Tunery().graders.delete(name, expected_version=expected_version), DELETED, as_json)


@endpoints.command("set")
def set_endpoint(
    name: str,
    url: str,
    key_variable: Annotated[
        str | None, typer.Option(help="Read the endpoint's API key from this environment variable.")
    ] = None,
    as_json: AsJson = False,
    expected_revision: ExpectedRevision = None,
) -> None:
    """Save an outside address, which the operator must allow. Its key is stored encrypted and is never shown."""
    if key_variable and not os.environ.get(key_variable):
        raise typer.BadParameter("no variable of that name is set", param_hint="--key-variable")
    key = os.environ.get(key_variable or "")
    show_one(Tunery().endpoints.set(name, url, api_key=key, expected_revision=expected_revision), _ENDPOINT, as_json)


@endpoints.command("list")
def list_endpoints(as_json: AsJson = False) -> None:
    """List endpoints, with the tokens used at each."""
    show_list(Tunery().endpoints.list(), _ENDPOINT, as_json, "No endpoints yet. Save one with: tunery endpoints set")


@endpoints.command("delete")
def delete_endpoint(name: str, as_json: AsJson = False, expected_revision: ExpectedRevision = None) -> None:
    """Delete an endpoint and its key."""
    show_one(Tunery().endpoints.delete(name, expected_revision=expected_revision), DELETED, as_json)


def _examples(path: Path) -> list[Any]:
    examples = []
    for line_number, text in enumerate(options.read_text(path).split("\n"), start=1):
        try:
            if text.strip():
                examples.append(json.loads(text.strip()))
        except (ValueError, RecursionError) as error:
            raise TuneryError(
                f"{path}, line {line_number}: not valid JSON ({error}). Write one object on each line."
            ) from None
    return examples


def _show_audit(report: Audit) -> None:
    for finding in report.findings:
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
                excerpt = repr(text[:ANSWER_CHARACTERS]) + ("..." if len(text) > ANSWER_CHARACTERS else "")
                say_field(label, excerpt + ("" if score is None else f" scores {number(score)}"))
        for mark in filter(None, [finding.mark, finding.right_mark]):
            say_field("Mark", f"{mark.id} of {mark.job_id}")
        print()
    source = f", with right answers from {report.right_answers}" if report.right_answers else ""
    if not report.passed:
        result = "Failed"
    elif report.conclusive:
        result = "Passed"
    else:
        result = "Inconclusive: no answer scored above another"
    say(f"{result}, on {report.rows} rows{source}.", "bold")
