"""Seconds for a one-step job and for a cold pool's first answer, with workloads forked and with each started afresh.

The model is tiny, so that nearly all the time is the start's. Each server has run one job before it is timed.
"""

import tempfile
import time
from pathlib import Path

from tests.support import tasks, tiny
from tests.support.server import Server


def seconds(folder, entry, forks):
    with Server(folder / f"data-{forks}", entry, fork_workloads=forks) as server:
        tenant = server.tenant()
        tenant.sdk.jobs.wait(tasks.start(tenant, max_steps=1))
        began = time.perf_counter()
        job = tenant.sdk.jobs.wait(tasks.start(tenant, max_steps=1))
        trained = time.perf_counter()
        tenant.sdk.chat(job.fine_tuned_model, "hi", max_tokens=1)
        return trained - began, time.perf_counter() - trained


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        entry = tiny.build(Path(scratch, "model"))
        afresh, forked = (seconds(Path(scratch), entry, forks) for forks in (False, True))
    for name, slow, quick in zip(["A one-step job", "A cold pool's first answer"], afresh, forked, strict=True):
        print(f"{name:<28} afresh {slow:5.1f} s   forked {quick:4.1f} s   {slow / quick:.1f}x")
