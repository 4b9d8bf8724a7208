"""What training reports. Keys are made from the step, so a replayed step replaces its events."""

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tunery.runner.grading import GradedGroup
from tunery.runner.scoring import Tally
from tunery.runner.types import StepReport
from tunery.schemas.attempts import EventReport
from tunery.schemas.rollouts import MAX_REPORT_BYTES, GroupReport, GroupReports, SampleReport, Split

BATCH_BYTES = 1024 * 1024


@dataclass(frozen=True)
class Trained:
    groups: list[GradedGroup]
    tally: Tally
    report: StepReport
    same_answer_share: float | None
    seconds: float


@dataclass(frozen=True)
class Validated:
    tally: Tally
    independent: Tally | None  # the evaluation grader's
    same_answer_share: float | None

    @property
    def means(self) -> dict[str, float | None]:
        independent = {"full_valid_evaluation_score": self.independent.mean} if self.independent else {}
        return {"full_valid_mean_reward": self.tally.mean, **independent}


def step_events(step: int, total: int, trained: Trained | None, valid: Validated | None) -> Iterator[EventReport]:
    """What the graders printed and how they failed, then the step's one `metrics` event."""
    data: dict[str, Any] = {"step": step, "total_steps": total}
    summary, tallies = [], {}
    if trained:
        samples = [sample for group in trained.groups for sample in group.samples]
        tallies["training"] = trained.tally
        summary.append(f"reward {_number(trained.tally.mean)}")
        data |= {
            "train_mean_reward": trained.tally.mean,
            "train_max_reward": max(trained.tally.scored, default=None),
            "train_parts": trained.tally.part_means,
            "train_groups": len(trained.groups),
            "train_samples": len(samples),
            "train_grader_errors": trained.tally.errors,
            "train_unscored": trained.tally.unscored,
            "train_truncated": sum(sample.truncated for sample in samples),
            "completion_tokens_mean": statistics.fmean(len(sample.tokens) for sample in samples),
            "same_answer_share": trained.same_answer_share,
            "groups_without_signal": trained.report.groups_without_signal,
            "updated": trained.report.updated,
            "gradient_norm": trained.report.gradient_norm,
            "seconds": round(trained.seconds, 3),
        }
    if valid:
        tallies["validation"] = valid.tally
        summary.append(f"validation reward {_number(valid.tally.mean)}")
        data |= {
            **valid.means,
            "valid_parts": valid.tally.part_means,
            "valid_samples": len(valid.tally.scores),
            "valid_grader_errors": valid.tally.errors,
            "valid_unscored": valid.tally.unscored,
            "valid_same_answer_share": valid.same_answer_share,
        }
        if valid.independent:
            tallies["evaluation"] = valid.independent
            summary.append(f"evaluation score {_number(valid.independent.mean)}")
            data["valid_evaluation_stderr"] = valid.independent.stderr
    for phase, tally in tallies.items():
        yield from _grader_events(step, phase, tally)
    data["judge_tokens"] = sum(tally.judge_tokens for tally in tallies.values())
    yield EventReport(
        key=f"metrics-{step}", type="metrics", message=f"Step {step}/{total}: {', '.join(summary)}", data=data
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
            )
            for answer, reply, score in zip(group.answers, group.replies, group.scores, strict=True)
        ]
        report = GroupReport(
            step=step, split=split, place=place, line=group.row.line, item=group.row.text, samples=samples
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
