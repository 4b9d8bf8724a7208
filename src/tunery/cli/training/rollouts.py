"""`tunery jobs rollouts`, `tunery jobs rescore` and the commands for marks.

A rollout is one answer that was sampled in training, with its score. A group is the rollouts for one prompt.
"""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, cast

import typer

from tunery.cli import options
from tunery.cli.output import DELETED, AsJson, print_json, print_table, say, say_field, show_one
from tunery.schemas.hyperparameters import Alarm
from tunery.schemas.marks import Label, Mark
from tunery.schemas.messages import Message
from tunery.schemas.rollouts import Only, Rollout, Sort, Split
from tunery.schemas.tool_calls import text_with_calls, transcript
from tunery.sdk.client import Tunery
from tunery.sdk.errors import TuneryError
from tunery.sdk.helpers.progress import number
from tunery.sdk.rollouts import RolloutOptions

RolloutId = Annotated[str, typer.Argument(help="Give the id that `jobs marks` or `jobs rollouts --json` shows.")]


def list_rollouts(
    job_id: str,
    sort: Annotated[Sort, typer.Option(help="List whole groups, latest first, or rank the answers.")] = "groups",
    step: int | None = None,
    split: Split = "training",
    group: Annotated[str | None, typer.Option(help="Show only the group with this id.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, show_default="16, or all for --export")] = None,
    export: Annotated[Path | None, typer.Option(help="Save the rollouts to this .csv or .jsonl file.")] = None,
    as_json: AsJson = False,
    task: options.WhichTask = None,
    first_step: int | None = None,
    last_step: int | None = None,
    only: Annotated[Only | None, typer.Option(help="Show only answers of this kind.")] = None,
    grader_version: Annotated[
        int | None, typer.Option(help="Show only what this version of the grader scored.")
    ] = None,
    alarm: Annotated[
        Alarm | None,
        typer.Option(help="Show the answers that last raised this alarm. Of the other filters, only --task applies."),
    ] = None,
) -> None:
    """Read the answers that a job sampled, with their scores."""
    selection = RolloutOptions(
        sort=sort,
        step=step,
        split=split,
        group=group,
        task=task,
        first_step=first_step,
        last_step=last_step,
        only=only,
        grader_version=grader_version,
    )
    if alarm:
        selection = _evidence(job_id, alarm, task)
    if export:
        say(f"Saved to {Tunery().jobs.export_rollouts(job_id, export, limit=limit, **selection)}")
        return
    rollouts = Tunery().jobs.rollouts(job_id, limit=limit or (None if group else 16), **selection)
    if as_json:
        print_json(rollouts)
        return
    names_grader = any(rollout.grader_version > 1 for rollout in rollouts)
    is_ranked = selection.get("sort", "groups") != "groups"
    for _, members in itertools.groupby(rollouts, lambda rollout: rollout.group):
        for index, rollout in enumerate(sorted(members, key=lambda each: 0 if is_ranked else -(each.score or 0))):
            if index == 0:
                _show_prompt(rollout, names_grader)
            say_field(number(rollout.score), _answer(rollout))
            _show_detail(rollout.parts, rollout.error, rollout.judge_reasoning, rollout.evaluation_score)
            _show_detail({}, rollout.evaluation_error and f"Evaluation grader: {rollout.evaluation_error}")
        print()
    if not rollouts:
        say("The rollouts that raised it are no longer stored." if alarm else "No stored rollout matches.")


def rescore(
    job_id: str,
    grader: options.GraderOption,
    step: int | None = None,
    groups: Annotated[int, typer.Option(help="Rescore this many of the latest groups.")] = 32,
    as_json: AsJson = False,
    task: options.WhichTask = None,
) -> None:
    """Preview how a revised grader would have scored a job's rollouts."""
    rescoring = Tunery().jobs.rescore(job_id, grader, step=step, groups=groups, task=task)
    if as_json:
        print_json(rescoring)
        return
    for change in rescoring.changes:
        _show_prompt(change.rollout)
        say_field(f"{number(change.rollout.score)} → {number(change.score)}", _answer(change.rollout), 15)
        _show_detail(change.parts, change.error, change.judge_reasoning, width=15)
        print()
    rows = [
        ("Mean reward", number(rescoring.mean_before), number(rescoring.mean_after)),
        ("Groups without signal", rescoring.groups_without_signal_before, rescoring.groups_without_signal_after),
    ]
    print_table(["", "Stored", "Revised"], rows)
    winners = f"{rescoring.groups_with_new_winner} of {rescoring.groups} groups have another winner"
    changes = f"{rescoring.changed} of {rescoring.samples} scores change"
    say(f"\n{changes}, {winners}, and the grader failed on {rescoring.errors} answer(s).")
    for refusal in rescoring.refusals:
        say(refusal, "yellow")


def list_marks(job_id: str, as_json: AsJson = False) -> None:
    """Read the answers that are marked good or bad, in a job and in those that it was forked from."""
    marks = Tunery().jobs.marks(job_id)
    if as_json:
        print_json(marks)
        return
    for marked in marks:
        _show_mark(marked, job_id)
        print()
    if not marks:
        say("No answer is marked. Mark one with: tunery jobs mark")


def mark(job_id: str, rollout_id: RolloutId, label: Label, as_json: AsJson = False) -> None:
    """Mark an answer good or bad, as an example for audits."""
    marked = Tunery().jobs.mark(job_id, rollout_id, label)
    if as_json:
        print_json(marked)
    else:
        _show_mark(marked, job_id)


def unmark(job_id: str, rollout_id: RolloutId, as_json: AsJson = False) -> None:
    """Remove an answer's mark."""
    show_one(Tunery().jobs.unmark(job_id, rollout_id), DELETED, as_json)


def _show_mark(marked: Mark, job_id: str) -> None:
    origin = [
        marked.id,
        marked.task,
        None if marked.step is None else f"step {marked.step}, {marked.group}",
        None if marked.job_id == job_id else f"from {marked.job_id}",
    ]
    say(", ".join(filter(None, origin)), "bold")
    asked = [message for message in marked.item["messages"] if message["role"] == "user"] or marked.item["messages"]
    say_field("Prompt", Message.model_validate(asked[-1]).content, style="cyan")
    say_field(marked.label.capitalize(), _answer(marked))


def _evidence(job_id: str, alarm: Alarm, task: str | None) -> RolloutOptions:
    """Return the filter of the job's latest alarm of this kind."""
    for event in reversed(Tunery().jobs.events(job_id)):
        if event.data.get("alarm") == alarm and task in (None, event.data.get("task")):
            return cast(RolloutOptions, event.data.get("rollouts") or {"step": event.data["step"]})
    raise TuneryError(f"The job has not raised the alarm {alarm}{f' in the task {task}' if task else ''}.")


def _show_prompt(rollout: Rollout, names_grader: bool = False) -> None:
    grader = f", grader version {rollout.grader_version}" if names_grader else ""
    task = f"{rollout.task}, " if rollout.task else ""
    say(f"Step {rollout.step}, {task}line {rollout.line}, {rollout.group}{grader}", "bold")
    say_field("Prompt", rollout.prompt, style="cyan")


def _answer(rollout: Rollout | Mark) -> str:
    text = transcript(rollout.turns) or text_with_calls(rollout.answer, rollout.tool_calls) or "(empty)"
    return f"{text} (cut off)" if rollout.finish_reason == "length" else text


def _show_detail(
    parts: Mapping[str, float | None],
    error: str | None,
    reasons: str = "",
    evaluation_score: float | None = None,
    width: int = 8,
) -> None:
    scores = dict(parts)
    if evaluation_score is not None:
        scores["evaluation score"] = evaluation_score
    score_line = ", ".join(f"{name} {number(score)}" for name, score in scores.items())
    for text in filter(None, [score_line, reasons, error]):
        say_field("", text, width, "dim")
