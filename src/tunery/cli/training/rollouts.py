"""`tunery jobs rollouts` and `tunery jobs rescore`."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from tunery.cli import options
from tunery.cli.output import AsJson, print_json, print_table, say, say_field, transcript
from tunery.schemas.rollouts import Rollout, Sort, Split
from tunery.sdk.client import Tunery
from tunery.sdk.helpers.progress import number
from tunery.sdk.rollouts import RolloutOptions


def list_rollouts(
    job_id: str,
    sort: Annotated[Sort, typer.Option(help="Whole groups, the latest first, or by score.")] = "groups",
    step: int | None = None,
    split: Split = "training",
    group: Annotated[str | None, typer.Option(help="Only the group with this id.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, show_default="16, or all for --export")] = None,
    export: Annotated[Path | None, typer.Option(help="Save them to this .csv or .jsonl file.")] = None,
    as_json: AsJson = False,
    task: options.WhichTask = None,
) -> None:
    """Read the answers that a job sampled, with their scores."""
    which = RolloutOptions(sort=sort, step=step, split=split, group=group, task=task)
    if export:
        say(f"Saved to {Tunery().jobs.export_rollouts(job_id, export, limit=limit, **which)}")
        return
    found = Tunery().jobs.rollouts(job_id, limit=limit or (None if group else 16), **which)
    if as_json:
        print_json(found)
        return
    for _, members in itertools.groupby(found, lambda rollout: rollout.group):
        for at, rollout in enumerate(sorted(members, key=lambda rollout: -(rollout.score or 0))):
            if not at:
                _show_prompt(rollout)
            say_field(number(rollout.score), _answer(rollout))
            _show_detail(rollout.parts, rollout.error, rollout.judge_reasoning, rollout.evaluation_score)
        print()
    if not found:
        say("No stored rollout matches.")


def rescore(
    job_id: str,
    grader: options.GraderOption,
    step: int | None = None,
    groups: Annotated[int, typer.Option(help="How many, the latest first.")] = 32,
    as_json: AsJson = False,
    task: options.WhichTask = None,
) -> None:
    """Preview how a revised grader would have scored a job's rollouts."""
    found = Tunery().jobs.rescore(job_id, grader, step=step, groups=groups, task=task)
    if as_json:
        print_json(found)
        return
    for change in found.changes:
        _show_prompt(change.rollout)
        say_field(f"{number(change.rollout.score)} → {number(change.score)}", _answer(change.rollout), 15)
        _show_detail(change.parts, change.error, width=15)
        print()
    rows = [
        ("Mean reward", number(found.mean_before), number(found.mean_after)),
        ("Groups without signal", found.groups_without_signal_before, found.groups_without_signal_after),
    ]
    print_table(["", "Stored", "Revised"], rows)
    winners = f"{found.groups_with_new_winner} of {found.groups} groups have another winner"
    say(f"\n{found.changed} of {found.samples} scores change, {winners}, and the grader failed on {found.errors}.")


def _show_prompt(rollout: Rollout) -> None:
    say(
        f"Step {rollout.step}, {f'{rollout.task}, ' if rollout.task else ''}line {rollout.line}, {rollout.group}",
        "bold",
    )
    say_field("Prompt", rollout.prompt, style="cyan")


def _answer(rollout: Rollout) -> str:
    return (transcript(rollout.turns) or rollout.answer or "(empty)") + " (cut off)" * (
        rollout.finish_reason == "length"
    )


def _show_detail(
    parts: Mapping[str, float | None],
    error: str | None,
    reasons: str = "",
    evaluation_score: float | None = None,
    width: int = 8,
) -> None:
    scores = {**parts, **({} if evaluation_score is None else {"evaluation score": evaluation_score})}
    for text in filter(None, [", ".join(f"{name} {number(score)}" for name, score in scores.items()), reasons, error]):
        say_field("", text, width, "dim")
