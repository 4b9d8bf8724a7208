"""`tunery evaluations` and `tunery promotions`."""

from typing import Annotated, Any

import typer
from pydantic_core import from_json
from rich.console import Console

from tunery.cli import options
from tunery.cli.output import (
    DELETED,
    AsJson,
    Columns,
    Limit,
    dollars,
    local_time,
    print_json,
    print_table,
    say,
    say_field,
    show_list,
    show_one,
    transcript,
)
from tunery.schemas.evaluations import Evaluation, Interval, Measure, Promotion
from tunery.sdk.client import Tunery
from tunery.sdk.helpers.progress import number

app = typer.Typer(help="Compare models on a file.", no_args_is_help=True)
promotions = typer.Typer(help="Move an alias to a model that has beaten its own.", no_args_is_help=True)

_EVALUATION: Columns[Evaluation] = {
    "Evaluation": lambda it: it.id,
    "Status": lambda it: it.status,
    "Rows": lambda it: f"{it.rows_done}/{it.total_rows}" if it.total_rows else None,
    "Created": lambda it: local_time(it.created_at),
}
_PROMOTION: Columns[Promotion] = {
    "Promotion": lambda it: it.id,
    "Status": lambda it: it.status,
    "Alias": lambda it: it.alias,
    "Candidate": lambda it: it.model,
}
_PROMOTION_DETAIL: Columns[Promotion] = {
    **_PROMOTION,
    "Incumbent": lambda it: it.incumbent,
    "Reason": lambda it: it.reason,
    "Deployment": lambda it: it.deployment,
    "Old one stops": lambda it: local_time(it.rollback_until),
}


@app.command()
def create(
    model: Annotated[
        list[str], typer.Option(help='A name, or JSON such as {"model": "...", "endpoint": "..."}. Repeat for more.')
    ],
    data: options.Data,
    grader: options.JobGrader = None,
    guard_rail: options.GuardRails = None,
    max_completion_tokens: int = 256,
    concurrency: int = 4,
    user_column: options.UserColumn = None,
    system_column: options.SystemColumn = None,
    wait: options.Wait = True,
    as_json: AsJson = False,
    environment: options.EnvironmentOption = None,
    max_turns: options.MaxTurns = None,
    max_seconds: options.MaxSeconds = None,
) -> None:
    """Have each model answer every row, and compare them with the first. Tokens are billed as usual."""
    client = Tunery()
    made = client.evaluations.create(
        models=list(map(_contestant, model)),
        data=data,
        grader=grader,
        environment=options.environment(environment, max_turns, max_seconds),
        guard_rails=options.pairs(guard_rail, "--guard-rail"),
        columns=options.columns(user_column, system_column),
        max_completion_tokens=max_completion_tokens,
        concurrency=concurrency,
    )
    if wait:
        say(f"Started {made.id}. Deleting it stops it.", stderr=True)
        with Console(stderr=True).status("Starting") as status:
            made = client.evaluations.wait(made, on_poll=lambda it: status.update(f"{it.rows_done} rows done"))
    (print_json if as_json else _show)(made)


@app.command()
def get(evaluation: str, as_json: AsJson = False) -> None:
    """Show an evaluation and its results."""
    (print_json if as_json else _show)(Tunery().evaluations.get(evaluation))


@app.command("list")
def list_evaluations(limit: Limit = 20, as_json: AsJson = False) -> None:
    """List evaluations, newest first."""
    show_list(
        Tunery().evaluations.list(limit), _EVALUATION, as_json, "None yet. Start one with: tunery evaluations create"
    )


@app.command()
def answers(evaluation: str, limit: Limit = 10, as_json: AsJson = False) -> None:
    """Read the models' answers side by side."""
    rows = Tunery().evaluations.answers(evaluation, limit)
    if as_json:
        print_json(rows)
        return
    for row in rows:
        say(f"Line {row.line}: {row.prompt}", "cyan")
        for label, outcome in row.outcomes.items():
            say(f"  {label}", "bold")
            say_field(
                f"  {number(outcome.score)}",
                "\n".join(filter(None, [transcript(outcome.turns) or outcome.answer, outcome.error])),
            )
        print()


@app.command()
def delete(evaluation: str, as_json: AsJson = False) -> None:
    """Stop an evaluation if it is running, and delete its answers."""
    show_one(Tunery().evaluations.delete(evaluation), DELETED, as_json)


@promotions.command("create")
def create_promotion(
    alias: str,
    model: Annotated[str, typer.Argument(help="The candidate.")],
    evaluation: Annotated[str, typer.Option(help="One that has both the candidate and the alias's model.")],
    guard_rail_tolerance: Annotated[float, typer.Option(help="How far a guard rail's mean may fall.")] = 0,
    rollback_seconds: Annotated[int, typer.Option(help="How long a replaced deployment runs on, billed.")] = 3600,
    canary_weight: options.CanaryWeight = None,
    wait: options.Wait = True,
    as_json: AsJson = False,
) -> None:
    """Move the alias if the candidate wins and no guard rail falls. Exits with 6 if it is not moved."""
    client = Tunery()
    made = client.promotions.create(
        alias,
        model,
        evaluation=evaluation,
        guard_rail_tolerance=guard_rail_tolerance,
        rollback_seconds=rollback_seconds,
        canary_weight=canary_weight,
    )
    show_one(made := client.promotions.wait(made) if wait else made, _PROMOTION_DETAIL, as_json)
    if made.status in ("rejected", "failed"):
        raise typer.Exit(6)


@promotions.command("get")
def get_promotion(promotion: str, as_json: AsJson = False) -> None:
    """Show a promotion."""
    show_one(Tunery().promotions.get(promotion), _PROMOTION_DETAIL, as_json)


@promotions.command("list")
def list_promotions(limit: Limit = 20, as_json: AsJson = False) -> None:
    """List promotions, newest first."""
    show_list(
        Tunery().promotions.list(limit), _PROMOTION, as_json, "None yet. Start one with: tunery promotions create"
    )


def _contestant(text: str) -> Any:
    try:
        return from_json(text) if text.lstrip().startswith("{") else text
    except ValueError as error:
        raise typer.BadParameter(f"not valid JSON ({error})", param_hint="--model") from None


def _show(evaluation: Evaluation) -> None:
    show_one(evaluation, {**_EVALUATION, "Error": lambda it: it.error and it.error.message}, False)
    if not (results := evaluation.results):
        return
    print()
    for letter, result in zip(letters := "ABCDEFGH"[: len(results)], results, strict=True):
        say(f"{letter}: {result.label}")
    measures: dict[str, list[Measure]] = {"Score": list(results)}
    measures |= {f"Guard rail {rail}": [each.guard_rails[rail] for each in results] for rail in results[0].guard_rails}
    rows: list[list[object]] = []
    for name, of_models in measures.items():
        rows.append([name, *(_interval(each.score, "") for each in of_models)])
        rows += (
            [["  against A", *(each.difference and _interval(each.difference, "+") for each in of_models)]]
            if results[1:]
            else []
        )
    rows += [
        [
            "Latency p50 / p95",
            *(each.latency_p50 and f"{each.latency_p50:,.0f} / {each.latency_p95:,.0f} ms" for each in results),
        ],
        [
            "1,000 requests",
            *("" if (cost := each.micros_per_1000_requests) is None else dollars(cost) for each in results),
        ],
        ["Cut off", *(each.truncated for each in results)],
        ["Errors", *(each.errors for each in results)],
    ]
    print()
    print_table(["", *letters], rows)
    say("\nRanges are 95% intervals.")
    for letter, result in zip(letters, results, strict=True):
        if result.first_error:
            say(f"{letter}'s first error: {result.first_error}", "yellow")


def _interval(estimate: Interval, sign: str) -> str:
    if estimate.mean is None:
        return "none"
    bounds = "" if estimate.low is None else f" ({estimate.low:{sign}.3f} to {estimate.high:{sign}.3f})"
    return f"{estimate.mean:{sign}.3f}{bounds}"
