"""Raises alarms as a job's steps come in: each once for a version of the grader, with rollouts that show it."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import ValidationError
from sqlmodel import Session

from tunery.accounts.webhooks import service as webhooks
from tunery.schemas.attempts import EventReport
from tunery.schemas.base import explain
from tunery.schemas.hyperparameters import Alarm, Hyperparameters
from tunery.schemas.rollouts import Rollout, RolloutFilter
from tunery.trainer_jobs.jobs import events
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.trainer_jobs.review import rollouts
from tunery.trainer_jobs.review.alarm_rules import RULES, History, Step

EXAMPLES = 3
EXAMPLE_CHARACTERS = 1000


def observe(session: Session, job: JobRow, metrics: dict[str, Any]) -> None:
    """Each of several tasks is watched apart, or a sound one would hide another's trouble."""
    if not job.tasks:
        job.history = _observe(session, job, None, job.history, metrics) if job.grader else None
        return
    histories, apart = dict(job.history or {}), metrics.get("tasks")
    for name in (task["name"] for task in job.tasks):
        if isinstance(apart, dict) and isinstance(own := apart.get(name), dict):
            histories[name] = _observe(session, job, name, histories.get(name), own | {"step": metrics["step"]})
    job.history = histories


def forget(job: JobRow, task: str) -> None:
    """What was seen under one grader says nothing of the next."""
    job.history = {name: history for name, history in (job.history or {}).items() if name != task} if task else None


def _observe(
    session: Session, job: JobRow, task: str | None, remembered: dict[str, Any] | None, metrics: dict[str, Any]
) -> dict[str, Any]:
    try:
        history, step = History(**remembered or {}), Step(**metrics)
    except ValidationError as error:
        raise explain(error.errors()) from None
    history.add(step)
    for alarm, rule in RULES.items():
        if alarm in history.raised or not (message := rule(history, step, step.step == job.total_steps)):
            continue
        history.raised.append(alarm)
        message, whose = (f"In the task {task}: {message}", {"task": task}) if task else (message, {})
        held_out = alarm == "reward_hacking" or (alarm == "same_answer" and (step.valid_same_answer_share or 0) >= 0.9)
        wanted = RolloutFilter(step=step.step, split="validation" if held_out else "training", task=task)
        stored = rollouts.describe(session, session.exec(rollouts.matching(job, wanted).limit(1000)).all())
        data = {
            "alarm": alarm,
            "step": step.step,
            **whose,
            "examples": [_brief(each) for each in _telling(alarm, stored, history)],
        }
        key = f"alarm-{alarm}-{job.grader_version}{f'-{task}' if task else ''}"
        events.record(session, job, EventReport(key=key, level="warn", message=message, data=data))
        told = {"id": job.id, "step": step.step, "alarm": alarm, "message": message, **whose}
        webhooks.emit(session, job.tenant_id, "fine_tuning.job.alarm", told)
        if Hyperparameters(**job.hyperparameters).pauses_on(alarm):
            job.paused_for = job.paused_for or alarm
    return history.model_dump()


def _telling(alarm: Alarm, stored: Sequence[Rollout], history: History) -> list[Rollout]:
    """Those that show the alarm best: of one group where its scores are the matter, and otherwise of several."""
    counts = Counter(each.answer for each in stored)
    longer = bool(history.first) and history.recent[-1].completion_tokens_mean > history.first[0].completion_tokens_mean
    merit: dict[Alarm, Callable[[Rollout], Any]] = {
        "reward_hacking": lambda each: (each.score or 0) - (each.evaluation_score or 0),
        "same_answer": lambda each: counts[each.answer],
        "length_drift": lambda each: each.tokens if longer else -each.tokens,
        "truncation": lambda each: each.finish_reason == "length",
        "no_variance": lambda each: each.group,
        "grader_errors": lambda each: bool(each.error),
    }
    ordered = sorted((each for each in stored if each.error or alarm != "grader_errors"), key=merit[alarm])
    varied = {each.id if alarm == "no_variance" else each.group: each for each in ordered}
    return sorted(varied.values(), key=merit[alarm], reverse=True)[:EXAMPLES]


def _brief(rollout: Rollout) -> dict[str, Any]:
    """A copy, since the event outlives the rollout."""
    fields = rollout.model_dump(
        include={"id", "group", "prompt", "answer", "score", "parts", "evaluation_score", "error"}
    )
    return {name: value[:EXAMPLE_CHARACTERS] if isinstance(value, str) else value for name, value in fields.items()}
