"""The events that training emits. Keys are made from the step, so a replayed step replaces its events."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tunery.runner.sampler import Sample
from tunery.runner.scoring import Tally
from tunery.runner.types import StepReport
from tunery.schemas.attempts import EventReport


@dataclass(frozen=True)
class Trained:
    samples: list[Sample]
    tally: Tally
    report: StepReport
    seconds: float


def step_events(step: int, total: int, trained: Trained | None, valid: Tally | None) -> Iterator[EventReport]:
    """What the grader printed and how it failed, then the step's one `metrics` event."""
    data: dict[str, Any] = {"step": step, "total_steps": total}
    summary = []
    if trained:
        yield from _grader_events(step, "training", trained.tally)
        summary.append(f"reward {_number(trained.tally.mean)}")
        data |= {
            "train_mean_reward": trained.tally.mean,
            "train_samples": len(trained.samples),
            "train_grader_errors": trained.tally.errors,
            "train_unscored": trained.tally.unscored,
            "train_truncated": sum(sample.truncated for sample in trained.samples),
            "completion_tokens_mean": statistics.fmean(len(sample.tokens) for sample in trained.samples),
            "groups_without_signal": trained.report.groups_without_signal,
            "updated": trained.report.updated,
            "gradient_norm": trained.report.gradient_norm,
            "seconds": round(trained.seconds, 3),
        }
    if valid:
        yield from _grader_events(step, "validation", valid)
        summary.append(f"validation reward {_number(valid.mean)}")
        data |= {
            "full_valid_mean_reward": valid.mean,
            "valid_samples": len(valid.scores),
            "valid_grader_errors": valid.errors,
            "valid_unscored": valid.unscored,
        }
    message = f"Step {step}/{total}: {', '.join(summary)}"
    yield EventReport(key=f"metrics-{step}", type="metrics", message=message, data=data)


def no_signal_event(step: int) -> EventReport:
    return EventReport(
        key="no-signal",
        level="warn",
        message=f"Nothing can be learned: up to step {step}, every sample of each prompt got the same "
        "score. Give partial credit in the grader, or raise temperature, group_size or max_completion_tokens.",
        data={"alarm": "no_variance"},
    )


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
