"""Reconciling and listing with 1,000 and with 100,000 finished jobs on PostgreSQL, and the costs behind capacity."""

import statistics
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from tests.support import postgres
from tests.support.staged import Stage
from tests.support.trivial import TrivialCompute
from tunery.accounts.callers import authenticate
from tunery.billing import ledger
from tunery.core import leases
from tunery.core.ids import digest
from tunery.core.settings import Settings
from tunery.operations.startup import open_platform
from tunery.serving.models import resolve_route
from tunery.trainer_jobs.jobs import reconciler
from tunery.trainer_jobs.jobs.tables import JobRow

SIZES = (1000, 100_000)
ROUNDS = 30
# What a finished job leaves, each with the columns that must differ between copies.
LEFT_BEHIND = {
    "jobs": "id",
    "attempts": "id owner_id",
    "events": "id job_id",
    "adapters": "id job_id model",
    "checkpoints": "id job_id adapter_id",
    "ledger": "source_key job_id",
}


class Installation:
    """One tenant owns all of its jobs, which is the hardest case for that tenant's lists."""

    def __init__(self, platform, size):
        self.stage = Stage(platform)
        self.client, compute = self.stage.tenant(), TrivialCompute()
        self.platform = compute.platform = replace(platform, compute=compute)
        self.first = self.run_job()
        with platform.db.write() as session:
            run = session.connection().exec_driver_sql
            for table, unique in LEFT_BEHIND.items():
                changes = {name: f"{name} || '-' || n" for name in unique.split()} | {"created_at": "created_at - n"}
                names = run(f"SELECT * FROM {table}").keys()
                columns = [changes.get(name, f'"{name}"') for name in names]
                run(f"INSERT INTO {table} SELECT {', '.join(columns)} FROM {table}, generate_series(1, {size - 1}) n")
            run("ANALYZE")

    def run_job(self):
        job = self.stage.submit(self.client, max_steps=1)
        while leases.step_once(self.platform.db, JobRow, partial(reconciler.step, self.platform)):
            pass
        assert self.stage.job(job).status == "succeeded"
        return job

    def measures(self):
        def get(path):
            return lambda: self.client.get(f"/v1/{path}").raise_for_status()

        return {
            "An idle poll": lambda: leases.claim(self.platform.db, JobRow),
            "A trivial job, from creation to its end": self.run_job,
            "The first page of jobs": get("fine_tuning/jobs"),
            "A page far down": get(f"fine_tuning/jobs?after={self.first}-900"),
            "A job's events": get(f"fine_tuning/jobs/{self.first}/events"),
            "The first page of adapters": get("adapters"),
            "Usage": get("usage"),
        }


def milliseconds(*actions):
    """Each one's median, taken in turn."""
    times = [[] for _ in actions]
    for _ in range(ROUNDS):
        for action, own in zip(actions, times, strict=True):
            started = time.perf_counter()
            action()
            own.append(1000 * (time.perf_counter() - started))
    return [statistics.median(own) for own in times]


def costs(installation):
    stage, db = installation.stage, installation.platform.db
    job = stage.admit(stage.submit(installation.client))
    workload, tenant = stage.workload(job), stage.job(job).tenant_id

    model = stage.job(installation.first).fine_tuned_model

    def charge_100_requests():
        keys = [str(time.perf_counter_ns() + n) for n in range(100)]
        with db.write(exclusive=False) as session:
            ledger.append(
                session,
                [ledger.Charge(tenant, m, key, 1, 1, "m") for key in keys for m in ("input_tokens", "output_tokens")],
            )

    def exclusive_write():
        with db.write() as session:
            session.get_one(JobRow, job).step += 1

    def look_up():
        authenticate(stage.platform, digest(installation.client.headers["Authorization"].removeprefix("Bearer ")))
        with db.read() as session:
            resolve_route(session, tenant, model)

    def watch():
        stage.change(JobRow, job, next_run_at=0)
        leases.step_once(db, JobRow, partial(reconciler.step, stage.platform))

    actions = {
        "Committing the charges of 100 requests": charge_100_requests,
        "Looking up a key and an adapter": look_up,
        "An exclusive write": exclusive_write,
        "A heartbeat, through the API": lambda: workload.post("heartbeat", json={"progress": 1}).raise_for_status(),
        "A reconciler's look at a running job, and one such write": watch,
    }
    for name, taken in zip(actions, milliseconds(*actions.values()), strict=True):
        print(f"{name}: {taken:.1f} ms")


if __name__ == "__main__":
    with ExitStack() as stack:
        server, folder = (
            stack.enter_context(postgres.server()),
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
        )
        small, large = (
            Installation(
                stack.enter_context(
                    open_platform(
                        Settings(data_dir=folder / str(size), database_url=server.new_database()), "http://test"
                    )
                ),
                size,
            )
            for size in SIZES
        )
        for (name, few), many in zip(small.measures().items(), large.measures().values(), strict=True):
            before, after = milliseconds(few, many)
            print(
                f"{name}: {before:.1f} ms with {SIZES[0]:,}, {after:.1f} ms with {SIZES[1]:,} ({after / before:.2f}x)"
            )
        costs(large)
