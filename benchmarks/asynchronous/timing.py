"""Runs a job and times its steps, as its owner sees them."""

import time
from statistics import fmean

from tests.support.tasks import REAL_MODEL
from tunery.catalog.shipped import SHIPPED

MICROS_A_SECOND = next(entry for entry in SHIPPED if entry.id == REAL_MODEL).prices.training_seconds / 1e6


def run_job(tenant, **settings):
    """Run a job, and return it with its metrics events' data. Each has `seen_at`, the time at which it arrived."""
    metrics = []

    def note(event):
        if event.type == "metrics":
            metrics.append(event.data | {"seen_at": time.monotonic()})

    return tenant.sdk.jobs.wait(tenant.sdk.jobs.create(**settings), on_event=note), metrics


def pace(job, steps):
    """Return a job's pace from the start of its first step, so that filling and draining the pipeline are counted."""
    if any(step["train_grader_errors"] or step["groups_without_signal"] for step in steps):
        raise SystemExit(f"A job skipped some learning, so its pace means nothing: {steps}")
    seconds = steps[0]["seconds"] + steps[-1]["seen_at"] - steps[0]["seen_at"]
    return {
        "steps_a_minute": 60 * len(steps) / seconds,
        "pool_seconds": job.spent_micros / MICROS_A_SECOND / len(steps),
        "staleness": fmean(step.get("staleness", 0) for step in steps),
    }


def print_paces(paces):
    """Print paces by their names, each beside the first."""
    first = next(iter(paces.values()))["steps_a_minute"]
    print(f"{'':24}{'steps a minute':>16}{'ratio':>8}{'mean staleness':>16}{'pool seconds a step':>21}")
    for name, each in paces.items():
        speed = each["steps_a_minute"]
        figures = f"{speed:16.1f}{speed / first:7.2f}x{each['staleness']:16.2f}{each['pool_seconds']:21.1f}"
        print(f"{name:24}{figures}", flush=True)
