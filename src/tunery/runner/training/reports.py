"""What a reinforcement job reports. Keys are made from the step, so a replayed step replaces its events."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

from tunery.learner.recipes import has_signal
from tunery.learner.types import Outcome, StepReport
from tunery.runner.rollouts.grading import GradedGroup
from tunery.runner.scoring import Sameness, Tally
from tunery.schemas.attempts import EventReport
from tunery.schemas.hyperparameters import ErrorScore
from tunery.schemas.rollouts import MAX_REPORT_BYTES, GroupReport, GroupReports, SampleReport, Split

BATCH_BYTES = 1024 * 1024
_VALIDATION_SCORES = {"full_valid_mean_reward": "validation reward", "full_valid_evaluation_score": "evaluation score"}
Groups = Sequence[GradedGroup]


def trained(step: int, groups: Groups, error_score: ErrorScore, report: StepReport, seconds: float) -> Outcome:
    def measure(own: Groups) -> dict[str, Any]:
        tally, samples = _tally(own, error_score), [sample for group in own for sample in group.samples]
        without_signal = sum(not has_signal(group.scores) for group in own)
        calls = [len(answer.sample["output_tools"]) for group in own for answer in group.answers if answer.turns]
        return {
            "train_mean_reward": tally.mean,
            "train_max_reward": max(tally.scored, default=None),
            "train_parts": tally.part_means,
            "train_groups": len(own),
            "train_samples": len(samples),
            "train_grader_errors": tally.errors,
            "train_unscored": tally.unscored,
            "train_truncated": sum(sample.truncated for sample in samples),
            "completion_tokens_mean": fmean(len(sample.tokens) for sample in samples),
            "entropy": -fmean(token.sampled_logprob for sample in samples for token in sample.tokens),
            "same_answer_share": own[0].task.sameness.share if len({group.task for group in own}) == 1 else None,
            "groups_without_signal": without_signal,
            "no_signal_share": without_signal / len(own),
        } | ({"tool_calls_mean": fmean(calls)} if calls else {})

    tally = _tally(groups, error_score)
    data = _with_tasks(groups, measure) | {"judge_tokens": tally.judge_tokens, "seconds": round(seconds, 3)}
    data |= {
        name: getattr(report, name) for name in ("updated", "gradient_norm", "kl", "clipped_share", "sampler_mismatch")
    }
    names = {"train_mean_reward": "reward"}
    return _outcome(data, names, list(_grader_events(step, "training", tally)), report.trained_tokens)


def validated(step: int, groups: Groups, error_score: ErrorScore) -> Outcome:
    def measure(own: Groups) -> dict[str, Any]:
        tally, evaluation = _tally(own, error_score), _tally(own, error_score, evaluation=True)
        sameness = Sameness(fewest=8, most=len(own))
        for group in own:
            sameness.observe(group.row.fingerprint, [group.answers[0].text])
        evaluated = {"full_valid_evaluation_score": evaluation.mean, "valid_evaluation_stderr": evaluation.stderr}
        return {
            "full_valid_mean_reward": tally.mean,
            "valid_parts": tally.part_means,
            "valid_samples": len(tally.scores),
            "valid_grader_errors": tally.errors,
            "valid_unscored": tally.unscored,
            "valid_same_answer_share": sameness.share,
            **(evaluated if evaluation.scores else {}),
        }

    data, weights = _with_tasks(groups, measure), {group.task.task.name: group.task.task.weight for group in groups}
    for name in _VALIDATION_SCORES:  # a task counts by its weight, however long its file is
        if means := {task: own[name] for task, own in data.get("tasks", {}).items() if own.get(name) is not None}:
            data[name] = fmean(means.values(), [weights[task] for task in means])
    tallies = {"validation": _tally(groups, error_score), "evaluation": _tally(groups, error_score, evaluation=True)}
    data["judge_tokens"] = sum(tally.judge_tokens for tally in tallies.values())
    events = [event for phase, tally in tallies.items() for event in _grader_events(step, phase, tally)]
    return _outcome(data, _VALIDATION_SCORES, events)


def _tally(groups: Groups, error_score: ErrorScore, evaluation: bool = False) -> Tally:
    tally = Tally(error_score)
    for group in groups:
        for reply in filter(None, [group.evaluation] if evaluation else group.replies):
            tally.add(reply, group.where)
    return tally


def _with_tasks(groups: Groups, measure: Callable[[Groups], dict[str, Any]]) -> dict[str, Any]:
    names = dict.fromkeys(group.task.task.name for group in groups if group.task.task.name)
    apart = {name: measure([group for group in groups if group.task.task.name == name]) for name in names}
    return measure(groups) | ({"tasks": apart} if apart else {})


def _outcome(data: dict[str, Any], scores: dict[str, str], events: list[EventReport], tokens: int = 0) -> Outcome:
    """`scores` are the fields that go into the summary and the checkpoint, with their names in words."""
    said, metrics = list[str](), dict[str, float | None]()
    for name in (name for name in scores if name in data):
        apart = {task: own[name] for task, own in data.get("tasks", {}).items() if name in own}
        each = ", ".join(f"{task} {_number(mean)}" for task, mean in apart.items())
        said.append(f"{scores[name]} {_number(data[name])}" + (f" ({each})" if each else ""))
        metrics |= {name: data[name]} | {f"tasks.{task}.{name}": mean for task, mean in apart.items()}
    return Outcome(
        ", ".join(said), data, {name: mean for name, mean in metrics.items() if mean is not None}, events, tokens
    )


def rollout_reports(step: int, split: Split, groups: Iterable[GradedGroup]) -> Iterator[GroupReports]:
    """In batches that keep each request, and the transaction that stores it, short."""
    batch: list[GroupReport] = []
    size = 0
    for place, group in enumerate(groups):
        samples = [
            SampleReport(
                answer=answer.text,
                reasoning=answer.reasoning,
                finish_reason=answer.finish_reason,
                token_ids=answer.token_ids,
                score=score,
                parts=reply.parts,
                error=reply.error,
                judge_reasoning=reply.reasoning,
                evaluation_score=group.evaluation_score,
                turns=answer.turns,
                environment_reward=answer.environment_reward,
            )
            for answer, reply, score in zip(group.answers, group.replies, group.scores, strict=True)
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
        if (own := len(report.model_dump_json().encode())) < MAX_REPORT_BYTES - 2 * BATCH_BYTES:
            batch, size = [*batch, report], size + own
        if size > BATCH_BYTES:
            yield GroupReports(groups=batch)
            batch, size = [], 0
    if batch:
        yield GroupReports(groups=batch)


def _grader_events(step: int, phase: str, tally: Tally) -> Iterator[EventReport]:
    if tally.output:
        yield EventReport(
            key=f"output-{phase}-{step}",
            message=f"The grader printed, in {phase} at step {step}:\n{tally.output.rstrip()}",
            data={"grader_output": tally.output},
        )
    if tally.errors:
        yield EventReport(
            key=f"errors-{phase}-{step}",
            level="warn",
            message=f"The grader failed on {tally.errors} of {len(tally.scores)} {phase} samples at step {step}. "
            f"The first failure, on {tally.first_error}",
            data={"grader_errors": tally.errors},
        )


def _number(mean: float | None) -> str:
    return "none" if mean is None else f"{mean:.3f}"
