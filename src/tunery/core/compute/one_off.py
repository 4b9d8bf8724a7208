"""Runs a workload that has no attempt and no reconciler, while the caller waits for it."""

import time

from tunery.core.compute.types import Compute, Observation, Workload

POLL_SECONDS = 0.2
IMAGE_PULL_SECONDS = 30.0  # the wait for an image whose pull is being refused, which more waiting would not fix


def run_to_end(compute: Compute, workload: Workload, wait_seconds: float, run_seconds: float) -> Observation:
    """Run a workload until it ends or takes too long, and return its last observation. It is always stopped.

    The workload may wait `wait_seconds` for a machine, and then has `run_seconds` more.
    """
    started_at = time.monotonic()
    try:
        compute.start(workload)
        while (observation := compute.observe(workload.name)).state in ("pending", "running"):
            limit = wait_seconds + (run_seconds if observation.state == "running" else 0)
            if observation.code == "image_pull":
                limit = min(limit, IMAGE_PULL_SECONDS)
            if time.monotonic() - started_at > limit:
                break
            time.sleep(POLL_SECONDS)
        return observation
    finally:
        compute.stop(workload.name)


def report_of(observation: Observation) -> str:
    """Return the last line of an ended workload's output, which is its report if it got as far as making one."""
    return observation.output.rpartition("\n")[2]
