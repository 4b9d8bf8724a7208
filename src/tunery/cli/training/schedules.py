"""`tunery schedules`."""

from typing import Annotated, cast

import typer

from tunery.cli import money, options
from tunery.cli.output import DELETED, AsJson, Columns, Limit, local_time, show_list, show_one
from tunery.cli.serving.traffic import Where, parse_filter
from tunery.schemas.schedules import Cycle, Schedule
from tunery.schemas.usage import in_dollars
from tunery.sdk.client import Tunery
from tunery.sdk.jobs import HyperparameterOptions

app = typer.Typer(help="Keep retraining an alias on its stored traffic.", no_args_is_help=True)

_SCHEDULE: Columns[Schedule] = {
    "Alias": lambda it: it.alias,
    "This month": lambda it: f"{in_dollars(it.spent_micros)} of {in_dollars(it.settings['budget_micros'])}",
    "Waiting for": lambda it: it.waiting_for,
}
_CYCLE: Columns[Cycle] = {
    "Started": lambda it: local_time(it.created_at),
    "Status": lambda it: it.status,
    "Rows": lambda it: f"{it.new_rows:,} new, {it.older_rows:,} older",
    "Cost": lambda it: in_dollars(it.spent_micros),
    "Job": lambda it: it.job_id,
    "Reason": lambda it: it.reason,
}


@app.command("set")
def set_schedule(
    alias: str,
    budget: Annotated[str, typer.Option(metavar="DOLLARS", help="For its jobs and evaluations, in a month.")],
    grader: options.JobGrader = None,
    method: options.Method = "reinforcement",
    settings: options.Settings = None,
    where: Where = None,
    min_new_rows: Annotated[int, typer.Option(help="A cycle starts once so many have come.")] = 100,
    max_rows: Annotated[int, typer.Option(help="In one cycle's training file.")] = 2000,
    older_share: Annotated[float, typer.Option(help="Of that file, the most that older rows fill.")] = 0.5,
    interval_seconds: Annotated[float, typer.Option(help="The least from one start to the next.")] = 3600,
    evaluation_data: Annotated[str | None, typer.Option(help="By default a tenth of the prompts are held out.")] = None,
    evaluation_grader: Annotated[str | None, typer.Option(help="Decides who wins, in place of --grader.")] = None,
    guard_rail: options.GuardRails = None,
    max_completion_tokens: Annotated[int, typer.Option(help="In the evaluation.")] = 256,
    canary_weight: options.CanaryWeight = None,
    environment: options.EnvironmentOption = None,
    max_turns: options.MaxTurns = None,
    max_seconds: options.MaxSeconds = None,
    as_json: AsJson = False,
) -> None:
    """Give an alias a schedule, in place of any that it has."""
    if (micros := money.limit(budget)) is None:
        raise typer.BadParameter("a schedule needs one", param_hint="--budget")
    made = Tunery().schedules.set(
        alias,
        budget_micros=micros,
        grader=grader,
        method=method,
        hyperparameters=cast(HyperparameterOptions, options.hyperparameters(settings)),
        filter=parse_filter(where),
        min_new_rows=min_new_rows,
        max_rows=max_rows,
        older_share=older_share,
        interval_seconds=interval_seconds,
        evaluation_data=evaluation_data,
        evaluation_grader=evaluation_grader,
        guard_rails=options.pairs(guard_rail, "--guard-rail"),
        max_completion_tokens=max_completion_tokens,
        canary_weight=canary_weight,
        environment=options.environment(environment, max_turns, max_seconds),
    )
    show_one(made, _SCHEDULE, as_json)


@app.command("list")
def list_schedules(as_json: AsJson = False) -> None:
    """List schedules, with what each waits for."""
    show_list(Tunery().schedules.list(), _SCHEDULE, as_json, "None yet. Make one with: tunery schedules set")


@app.command()
def cycles(alias: str, limit: Limit = 20, as_json: AsJson = False) -> None:
    """List an alias's cycles, newest first."""
    show_list(Tunery().schedules.cycles(alias, limit), _CYCLE, as_json, "None yet. See why with: tunery schedules list")


@app.command()
def delete(alias: str, as_json: AsJson = False) -> None:
    """Stop a schedule, and any cycle that is running."""
    show_one(Tunery().schedules.delete(alias), DELETED, as_json)
