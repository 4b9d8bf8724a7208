"""`tunery evaluations` and `tunery promotions`: compare models on a dataset, and move an alias to the winner."""

from typing import Annotated, Any, Literal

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
)
from tunery.schemas.evaluations import Evaluation, Interval, Measure, Promotion, RowFilter, RowSort
from tunery.schemas.tool_calls import text_with_calls, transcript
from tunery.sdk.client import Tunery

app = options.command_group("Compare models on a dataset.")
promotions = options.command_group("Move an alias to a model that has beaten the alias's current model.")

_EVALUATION: Columns[Evaluation] = {
    "Evaluation": lambda evaluation: evaluation.id,
    "Status": lambda evaluation: _status(evaluation) + ", with warnings" * bool(evaluation.warnings),
    "Rows": lambda evaluation: f"{evaluation.rows_done}/{evaluation.total_rows}" if evaluation.total_rows else None,
    "Created": lambda evaluation: local_time(evaluation.created_at),
}
_PROMOTION: Columns[Promotion] = {
    "Promotion": lambda promotion: promotion.id,
    "Status": lambda promotion: promotion.status,
    "Alias": lambda promotion: promotion.alias,
    "Candidate": lambda promotion: promotion.model,
}
_PROMOTION_DETAIL: Columns[Promotion] = {
    **_PROMOTION,
    "Incumbent": lambda promotion: promotion.incumbent,
    "Reason": lambda promotion: promotion.reason,
    "Deployment": lambda promotion: promotion.deployment,
    "Old one stops": lambda promotion: local_time(promotion.rollback_until),
}


@app.command()
def create(
    model: Annotated[
        list[str],
        typer.Option(help='Give a name, or JSON such as {"model": "...", "endpoint": "..."}. Repeat for more.'),
    ],
    data: options.Data,
    grader: options.OptionalGrader = None,
    guard_rail: options.GuardRails = None,
    max_completion_tokens: int = 256,
    concurrency: int = 4,
    user_column: options.UserColumn = None,
    system_column: options.SystemColumn = None,
    prompt_template: options.PromptTemplate = None,
    column_options: options.ColumnOptions = None,
    wait: options.Wait = True,
    as_json: AsJson = False,
    environment: options.EnvironmentOption = None,
    max_turns: options.MaxTurns = None,
    max_seconds: options.MaxSeconds = None,
    response_format: options.ResponseFormat = None,
) -> None:
    """Have each model answer every row, and compare each with the first model. Tokens are billed as usual."""
    client = Tunery()
    evaluation = client.evaluations.create(
        models=list(map(_contestant, model)),
        data=data,
        grader=grader,
        environment=options.environment(environment, max_turns, max_seconds),
        guard_rails=options.pairs(guard_rail, "--guard-rail"),
        columns=options.columns(user_column, system_column, template=prompt_template, others=column_options),
        max_completion_tokens=max_completion_tokens,
        concurrency=concurrency,
        response_format=options.response_format(response_format),
    )
    if wait:
        say(f"Started {evaluation.id}. To stop it: tunery evaluations stop {evaluation.id}", stderr=True)
        with Console(stderr=True).status("Starting") as status:
            evaluation = client.evaluations.wait(
                evaluation, on_poll=lambda latest: status.update(f"{latest.rows_done} rows done")
            )
    (print_json if as_json else _show)(evaluation)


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
def answers(
    evaluation: str,
    limit: Limit = 10,
    as_json: AsJson = False,
    sort: Annotated[
        RowSort | None,
        typer.Option(help="Sort by the model's score, its difference from the first model's, or the size of that."),
    ] = None,
    descending: Annotated[bool, typer.Option("--descending", help="Put the highest first.")] = False,
    only: Annotated[RowFilter | None, typer.Option(help="Show only the rows where the model's answer is such.")] = None,
    model: Annotated[
        str | None, typer.Option(help="Sort and filter by the model with this label. The default is the second.")
    ] = None,
) -> None:
    """Read the models' answers side by side."""
    order: Literal["asc", "desc"] = "desc" if descending else "asc"
    rows = Tunery().evaluations.answers(evaluation, limit, sort=sort, order=order, only=only, model=model)
    if as_json:
        print_json(rows)
        return
    if not rows:
        say("No rows match." if only else "No rows have been answered.")
    for row in rows:
        say(f"Line {row.line}: {row.prompt}", "cyan")
        for label, outcome in row.outcomes.items():
            say(f"  {label}", "bold")
            texts = [transcript(outcome.turns) or text_with_calls(outcome.answer, outcome.tool_calls), outcome.error]
            texts.append(outcome.judge_reasoning and f"Reasons: {outcome.judge_reasoning}")
            say_field(f"  {_score(outcome.score)}", "\n".join(filter(None, texts)))
        print()


@app.command()
def stop(evaluation: str, as_json: AsJson = False) -> None:
    """Stop an evaluation for good. It keeps the rows that it has answered, and its tokens so far are billed."""
    (print_json if as_json else _show)(Tunery().evaluations.stop(evaluation))


@app.command()
def delete(evaluation: str, as_json: AsJson = False) -> None:
    """Stop an evaluation if it is running, and delete its answers."""
    show_one(Tunery().evaluations.delete(evaluation), DELETED, as_json)


@promotions.command("create")
def create_promotion(
    alias: str,
    model: Annotated[str, typer.Argument(help="Give the candidate, which is the model that may take over the alias.")],
    evaluation: Annotated[
        str, typer.Option(help="Decide by this evaluation. It must include the candidate and the alias's model.")
    ],
    guard_rail_tolerance: Annotated[float, typer.Option(help="Let a guard rail's mean score fall by this much.")] = 0,
    rollback_seconds: Annotated[
        int, typer.Option(help="Keep a replaced deployment running, and billed, for this long.")
    ] = 3600,
    canary_weight: options.CanaryWeight = None,
    wait: options.Wait = True,
    as_json: AsJson = False,
) -> None:
    """Move an alias if the candidate wins and no guard rail falls. Exits with 6 if the alias is not moved."""
    client = Tunery()
    promotion = client.promotions.create(
        alias,
        model,
        evaluation=evaluation,
        guard_rail_tolerance=guard_rail_tolerance,
        rollback_seconds=rollback_seconds,
        canary_weight=canary_weight,
    )
    if wait:
        promotion = client.promotions.wait(promotion)
    show_one(promotion, _PROMOTION_DETAIL, as_json)
    if promotion.status in ("rejected", "failed"):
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
    """Parse one --model option: a model's name, or JSON that describes an outside model."""
    try:
        return from_json(text) if text.lstrip().startswith("{") else text
    except ValueError as error:
        raise typer.BadParameter(f"not valid JSON ({error})", param_hint="--model") from None


def _status(evaluation: Evaluation) -> str:
    if not evaluation.stop_requested:
        return evaluation.status
    return "stopped" if evaluation.status == "failed" else "stopping"


def _show(evaluation: Evaluation) -> None:
    show_one(
        evaluation, {**_EVALUATION, "Error": lambda evaluation: evaluation.error and evaluation.error.message}, False
    )
    results = evaluation.results
    if not results:
        return
    print()
    letters = "ABCDEFGH"[: len(results)]
    for letter, result in zip(letters, results, strict=True):
        say(f"{letter}: {result.label}")
    measures: dict[str, list[Measure]] = {"Score": list(results)}
    for rail in results[0].guard_rails:
        measures[f"Guard rail {rail}"] = [result.guard_rails[rail] for result in results]
    rows: list[list[object]] = []
    for name, by_model in measures.items():
        rows.append([name, *(_interval(measure.score, "") for measure in by_model)])
        if len(results) > 1:
            differences = [measure.difference and _interval(measure.difference, "+") for measure in by_model]
            rows.append(["  against A", *differences])
    latencies = [
        result.latency_p50 and f"{result.latency_p50:,.0f} / {result.latency_p95:,.0f} ms" for result in results
    ]
    costs = [result.micros_per_1000_requests for result in results]
    rows += [
        ["Latency p50 / p95", *latencies],
        ["1,000 requests", *("" if cost is None else dollars(cost) for cost in costs)],
        ["Cut off", *(result.truncated for result in results)],
        ["Errors", *(result.errors for result in results)],
    ]
    print()
    print_table(["", *letters], rows)
    say("\nRanges are 95% intervals.")
    for warning in evaluation.warnings:
        say(warning, "yellow")
    for letter, result in zip(letters, results, strict=True):
        if result.first_error:
            say(f"{letter}'s first error: {result.first_error}", "yellow")


def _interval(estimate: Interval, sign: str) -> str:
    """Format a mean and its confidence interval. `sign` is "+" to show the sign of positive numbers too."""
    if estimate.mean is None:
        return "none"
    bounds = "" if estimate.low is None else f" ({_score(estimate.low, sign)} to {_score(estimate.high, sign)})"
    return f"{_score(estimate.mean, sign)}{bounds}"


def _score(value: float | None, sign: str = "") -> str:
    """Format a score with three decimals, or with two significant digits if it is small and no rounding error."""
    if value is None:
        return "none"
    return f"{value:{sign}.2g}" if 1e-12 < abs(value) < 0.01 else f"{value:{sign}.3f}"
