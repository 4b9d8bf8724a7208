"""The bills of real jobs: one that moves from two ranks to one, and one whose judge is called ahead of a pause."""

import sqlite3
import threading
import zlib
from contextlib import closing

import pytest

from tests.support import outside, tasks
from tests.support.server import Server, eventually
from tunery.runner.training.batches import batch_indices
from tunery.schemas.models import Prices

pytestmark = pytest.mark.long

JUDGE = {
    "type": "label_model",
    "model": "test/judge",
    "input": [{"role": "user", "content": "{{ item.at }} {{ sample.output_text }}"}],
    "labels": ["a"],
    "passing_labels": ["a"],
    "sampling_params": {"max_completions_tokens": 2000},  # a random model takes long to end its reason
}


def query(server, sql):
    with closing(sqlite3.connect(server.folder / "tunery.db")) as database:
        return database.execute(sql).fetchall()


def test_a_job_that_pauses_on_two_ranks_and_resumes_on_one_pays_for_each_as_it_was(tmp_path, tiny_entry):
    with Server(tmp_path / "data", tiny_entry, training_cpu_ranks=2) as server:
        tenant = server.tenant()
        job = tenant.sdk.jobs.wait(tasks.start(tenant, max_steps=2, review_every=1, compute="dedicated"), timeout=500)
        assert (job.status, job.gpus, job.estimate.gpus) == ("paused", 2, 2)
        server.stop()
        server.environment["TUNERY_TRAINING_CPU_RANKS"] = "1"
        server.start()
        job = tenant.sdk.jobs.wait(tenant.sdk.jobs.resume(job), timeout=500)
        assert (job.status, job.gpus, job.estimate.gpus) == ("succeeded", 1, 1)
        (first,), (second,) = query(server, "SELECT billed_seconds FROM attempts WHERE kind = 'train' ORDER BY number")
        assert min(first, second) > 0
        assert tenant.used("training_seconds") == 2 * first + second == job.spent_micros / 100


def test_a_job_that_works_ahead_pays_for_the_judges_and_the_time_of_exactly_the_steps_that_it_keeps(
    tmp_path, tiny_entry
):
    a_micro_a_token = Prices(input_tokens=10**6, output_tokens=10**6, training_seconds=0)
    judge = tiny_entry.model_copy(update={"id": "test/judge", "context_length": 8192, "prices": a_micro_a_token})
    gate = threading.Event()

    def hold_back_step_two(body):
        if body["item"]["at"] == batch_indices(8, 2, 1, 2)[0]:
            gate.wait(500)
        return 200, {"score": zlib.crc32(body["sample"]["output_text"].encode()) / 2**32}

    with (
        outside.running() as service,
        Server(tmp_path / "data", tiny_entry, judge, allowed_destinations=service.url) as server,
    ):
        service.answer = hold_back_step_two
        tenant = server.tenant()
        graders = {"judge": JUDGE, "service": {"type": "http", "url": service.url}}
        grader = {"type": "multi", "name": "both", "graders": graders, "calculate_output": "service"}
        job = tasks.start(tenant, grader=grader, max_steps=4, group_size=2, max_staleness=2)

        def check_judges_bill():
            paid = tenant.sdk.jobs.get(job).spent_micros - 100 * tenant.used("training_seconds")
            assert paid == sum(data["judge_tokens"] for data in tenant.metrics(job)) > 0

        eventually(lambda: query(server, "SELECT 1 FROM ledger WHERE step = 4") and tenant.metrics(job), 500)
        tenant.sdk.jobs.set_budget(job, 1)
        eventually(lambda: tenant.sdk.jobs.get(job).paused_for)
        gate.set()
        paused = tenant.sdk.jobs.wait(job, timeout=500)
        assert paused.paused_for == "budget" and paused.step <= 2
        check_judges_bill()
        ((billed, saved, used),) = query(
            server, "SELECT billed_seconds, saved_seconds, observed_seconds FROM attempts WHERE kind = 'train'"
        )
        assert billed == int(saved) and saved < used

        tenant.sdk.jobs.set_budget(job, None)
        assert tenant.sdk.jobs.wait(tenant.sdk.jobs.resume(job), timeout=500).status == "succeeded"
        check_judges_bill()
