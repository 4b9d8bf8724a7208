"""Builds a reinforcement job's metrics, events and stored rollouts.

An event's key is made from its step, so a step that is run again replaces its events.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

from tunery.learner.steps.recipes import has_signal
from tunery.learner.steps.types import StepReport
from tunery.runner.rollouts.grading import GradedGroup
from tunery.runner.scoring import SameAnswers, ScoreStats
from tunery.runner.training.method import Outcome
from tunery.schemas.attempts import EventReport
from tunery.schemas.hyperparameters import ErrorScore
from tunery.schemas.jobs import MAX_ERROR_CHARACTERS
from tunery.schemas.rollouts import MAX_REPORT_BYTES, GroupReport, GroupReports, SampleReport, Split

BATCH_BYTES = 1024 * 1024
MAX_GROUP_BYTES = MAX_REPORT_BYTES - 2 * BATCH_BYTES
_VALIDATION_SCORES = {"full_valid_mean_reward": "validation reward", "full_valid_evaluation_score": "evaluation score"}
# For each of those scores, the field that counts its grader's failures.
_VALIDATION_ERRORS = {
    "full_valid_mean_reward": "valid_grader_errors",
    "full_valid_evaluation_score": "valid_evaluation_errors",
}
_FROM_THE_LEARNER = ("updated", "gradient_norm", "kl", "clipped_share", "sampler_mismatch", "stale_mismatch")
Groups = Sequence[GradedGroup]


def training_outcome(
    step: int, groups: Groups, error_score: ErrorScore, report: StepReport, times: dict[str, float]
) -> Outcome:
    """Summarise a training step from all the groups that it sampled, the learner's report, and its `times`."""

    def measure(subset: Groups) -> dict[str, Any]:
        stats = _score_stats(subset, error_score)
        samples = [sample for group in subset for sample in group.samples]
        is_one_task = len({group.task for group in subset}) == 1
        without_signal = sum(not has_signal(group.scores) for group in subset)
        tool_calls = [
            len(answer.calls) for group in subset if group.task.episodes or group.row.tools for answer in group.answers
        ]
        return {
            "train_mean_reward": stats.mean,
            "train_max_reward": max(stats.scored, default=None),
            "train_parts": stats.part_means,
            "train_groups": len(subset),
            "train_samples": len(samples),
            "train_grader_errors": stats.errors,
            "train_unscored": stats.unscored,
            "train_truncated": sum(sample.truncated for sample in samples),
            "completion_tokens_mean": fmean(len(sample.tokens) for sample in samples),
            "entropy": -fmean(token.sampled_logprob for sample in samples for token in sample.tokens),
            "same_answer_share": subset[0].task.same_answers.share if is_one_task else None,
            "groups_without_signal": without_signal,
            "no_signal_share": without_signal / len(subset),
        } | ({"tool_calls_mean": fmean(tool_calls)} if tool_calls else {})

    stats = _score_stats(groups, error_score)
    staleness = [steps for group in groups for steps in group.staleness]
    data = _with_tasks(groups, measure) | {"judge_tokens": stats.judge_tokens}
    data |= {name: round(seconds, 3) for name, seconds in times.items()}
    data |= {"staleness": fmean(staleness), "max_staleness": max(staleness)}
    data |= {name: getattr(report, name) for name in _FROM_THE_LEARNER}
    events = list(_grader_events(step, "training", stats))
    return _outcome(data, {"train_mean_reward": "reward"}, events, report.trained_tokens)


def validation_outcome(step: int, groups: Groups, error_score: ErrorScore) -> Outcome:
    """Summarise a validation, in which each group is one greedy answer.

    A grader that failed on nearly every answer gives no score, so that it cannot choose the best model.
    """

    def measure(subset: Groups) -> dict[str, Any]:
        stats = _score_stats(subset, error_score)
        evaluation = _score_stats(subset, error_score, evaluation=True)
        same_answers = SameAnswers(min_prompts=8, max_prompts=len(subset))
        for group in subset:
            same_answers.observe(group.row.fingerprint, [group.answers[0].shown])
        evaluated = {
            "full_valid_evaluation_score": None if evaluation.failing else evaluation.mean,
            "valid_evaluation_stderr": evaluation.stderr,
            "valid_evaluation_errors": evaluation.errors,
        }
        return {
            "full_valid_mean_reward": None if stats.failing else stats.mean,
            "valid_parts": stats.part_means,
            "valid_samples": len(stats.scores),
            "valid_grader_errors": stats.errors,
            "valid_unscored": stats.unscored,
            "valid_same_answer_share": same_answers.share,
            **(evaluated if evaluation.scores else {}),
        }

    data = _with_tasks(groups, measure)
    weights = {group.task.task.name: group.task.task.weight for group in groups}
    for name in _VALIDATION_SCORES:  # a task counts by its weight, however long its file is
        means = {task: mean for task, mean in _by_task(data, name).items() if mean is not None}
        errors = _by_task(data, _VALIDATION_ERRORS[name])
        if any(errors[task] for task in errors.keys() - means.keys()):
            data[name] = None  # a mean of the other tasks alone could not be compared with another step's
        elif means:
            data[name] = fmean(means.values(), [weights[task] for task in means])
    stats_by_phase = {
        "validation": _score_stats(groups, error_score),
        "evaluation": _score_stats(groups, error_score, evaluation=True),
    }
    data["judge_tokens"] = sum(stats.judge_tokens for stats in stats_by_phase.values())
    events = [event for phase, stats in stats_by_phase.items() for event in _grader_events(step, phase, stats)]
    return _outcome(data, _VALIDATION_SCORES, events)


def _score_stats(groups: Groups, error_score: ErrorScore, evaluation: bool = False) -> ScoreStats:
    stats = ScoreStats(error_score)
    for group in groups:
        for reply in filter(None, [group.evaluation] if evaluation else group.replies):
            stats.add(reply, group.location)
    return stats


def _with_tasks(groups: Groups, measure: Callable[[Groups], dict[str, Any]]) -> dict[str, Any]:
    """Measure all the groups together, and under "tasks" each named task's groups apart."""
    names = dict.fromkeys(group.task.task.name for group in groups if group.task.task.name)
    by_task = {name: measure([group for group in groups if group.task.task.name == name]) for name in names}
    return measure(groups) | ({"tasks": by_task} if by_task else {})


def _by_task(data: dict[str, Any], name: str) -> dict[str, Any]:
    """Return one field's value for each task that has it."""
    return {task: fields[name] for task, fields in data.get("tasks", {}).items() if name in fields}


def _outcome(data: dict[str, Any], labels: dict[str, str], events: list[EventReport], tokens: int = 0) -> Outcome:
    """Build an outcome. `labels` maps each field of `data` for the summary and the checkpoint to its label."""
    phrases = []
    metrics: dict[str, float | None] = {}
    for name, label in labels.items():
        if name not in data:
            continue
        by_task = _by_task(data, name)
        detail = ", ".join(f"{task} {_number(mean)}" for task, mean in by_task.items())
        phrases.append(f"{label} {_number(data[name])}" + (f" ({detail})" if detail else ""))
        metrics |= {name: data[name]} | {f"tasks.{task}.{name}": mean for task, mean in by_task.items()}
    return Outcome(
        ", ".join(phrases), data, {name: mean for name, mean in metrics.items() if mean is not None}, events, tokens
    )


def rollout_reports(step: int, split: Split, groups: Iterable[GradedGroup]) -> Iterator[GroupReports | EventReport]:
    """Yield the groups for the control plane to store, as `in_batches` does."""
    located = _group_reports(step, split, groups)
    return in_batches(located, "lower group_size, or shorten the row or tool results")


def _group_reports(step: int, split: Split, groups: Iterable[GradedGroup]) -> Iterator[tuple[str, GroupReport]]:
    for place, group in enumerate(groups):
        samples = [
            SampleReport(
                answer=answer.text,
                reasoning=answer.reasoning,
                finish_reason=answer.finish_reason,
                raw_text=None if answer.raw_text == answer.text else answer.raw_text,
                token_ids=answer.token_ids,
                trainer_state=answer.trainer_state,
                staleness=staleness,
                null_columns=group.null_columns,
                score=score,
                parts=reply.parts,
                error=reply.error,
                judge_reasoning=reply.reasoning,
                evaluation_score=group.evaluation_score,
                evaluation_error=group.evaluation.error if group.evaluation else None,
                tool_calls=answer.tool_calls,
                turns=answer.turns,
                environment_reward=answer.environment_reward,
                environment_failed=answer.failure is not None,
            )
            for answer, reply, score, staleness in zip(
                group.answers, group.replies, group.scores, group.staleness, strict=True
            )
        ]
        report = GroupReport(
            step=step,
            split=split,
            place=place,
            line=group.row.line,
            item=group.row.text,
            samples=samples,
            task=group.task.task.name,
        )
        yield group.location, report


def in_batches(groups: Iterable[tuple[str, GroupReport]], remedy: str) -> Iterator[GroupReports | EventReport]:
    """Yield groups, each given with its location, in batches that keep each request and its transaction short.

    In place of a group that is too large for any request, yield a warning that advises `remedy`.
    """
    batch: list[GroupReport] = []
    batch_bytes = 0
    for location, report in groups:
        report_bytes = len(report.model_dump_json().encode())
        if report_bytes >= MAX_GROUP_BYTES:
            message = (
                f"Some rollouts are not stored, most recently those of {location} at step {report.step}, because "
                f"the group takes {report_bytes / 2**20:.0f} MB and the limit is {MAX_GROUP_BYTES / 2**20:.0f}. "
                f"Training is not affected. To keep them all, {remedy}."
            )
            yield EventReport(key="group-too-large", level="warn", message=message)
            continue
        batch.append(report)
        batch_bytes += report_bytes
        if batch_bytes > BATCH_BYTES:
            yield GroupReports(groups=batch)
            batch = []
            batch_bytes = 0
    if batch:
        yield GroupReports(groups=batch)


def _grader_events(step: int, phase: str, stats: ScoreStats) -> Iterator[EventReport]:
    if stats.output:
        yield EventReport(
            key=f"output-{phase}-{step}",
            message=f"The grader printed, in {phase} at step {step}:\n{stats.output.rstrip()}",
            data={"step": step, "grader_output": stats.output},
        )
    if stats.refusals:
        yield EventReport(
            key=f"refusals-{phase}",
            level="warn",
            message="\n".join([f"Scores may be wrong in {phase}, most recently at step {step}.", *stats.refusals]),
            data={"step": step, "sandbox_refusals": stats.refusals},
        )
    if stats.errors:
        grader = "The evaluation grader" if phase == "evaluation" else "The grader"
        samples = "training samples" if phase == "training" else "validation samples"
        effect = ", so its mean is not reported" if stats.failing and phase != "training" else ""
        yield EventReport(
            key=f"errors-{phase}-{step}",
            level="warn",
            message=f"{grader} failed on {stats.errors} of {len(stats.scores)} {samples} at step {step}{effect}. "
            f"The first failure, on {stats.first_error:.{MAX_ERROR_CHARACTERS}}",
            data={"step": step, "grader_errors": stats.errors},
        )


def _number(mean: float | None) -> str:
    if mean is None:
        return "none"
    return f"{mean:.3g}" if 0 < abs(mean) < 0.01 else f"{mean:.3f}"
