"""What a job pays on several GPUs, and for work that it does ahead. The test plays the runner and its replica."""

import itertools
import time

import pytest

from tests.support import tasks
from tunery.billing import ledger
from tunery.core.tables import AttemptRow
from tunery.trainer_jobs.jobs import service as jobs
from tunery.trainer_jobs.review import revisions

pytestmark = pytest.mark.long_on("postgres")

SECOND = 100  # the price of a second on one GPU, in micro-dollars
ROUND = {"prompts": [5], "answers": [5], "sampling_seconds": 0, "grading_seconds": 0}


class Job:
    """A running job, on so many GPUs."""

    def __init__(self, stage, gpus=1, **options):
        stage.platform.settings.training_cpu_ranks = gpus
        self.stage = stage
        self.client = stage.tenant()
        self.id = stage.admit(stage.submit(self.client, **options))
        self.path = f"/v1/fine_tuning/jobs/{self.id}"
        self.tenant_id = stage.job(self.id).tenant_id
        self._calls = itertools.count()

    @property
    def shown(self):
        return self.client.get(self.path).json()

    @property
    def spent(self):
        return self.shown["spent_micros"]

    def messages(self, about):
        events = self.client.get(f"{self.path}/events", params={"order": "asc", "limit": 100}).json()["data"]
        return [event["message"] for event in events if about in event["message"]]

    def share(self, seconds, saved=0):
        """Have the replica report the job's share, and how much of that its last save keeps."""
        replica = self.stage.replica(self.id)
        self.stage.change(AttemptRow, replica.id, created_at=time.time() - 10_000)
        shares = {self.stage.attempt(self.id).id: {"seconds": seconds, "saved_seconds": saved}}
        beat = {"progress": 1, "pool": {"shares": shares, "busy_seconds": 5000}}
        self.stage.as_attempt(replica.id).post("heartbeat", json=beat).raise_for_status()

    def judge(self, micros, step):
        source = str(next(self._calls))
        charge = ledger.Charge(self.tenant_id, "input_tokens", source, micros, 10**6, "m", job_id=self.id, step=step)
        with self.stage.platform.db.write() as session:
            ledger.append(session, [charge])

    def report(self, *steps):
        for step in steps:
            self.stage.report(self.id, step)

    def checkpoint(self, step):
        self.stage.checkpoint(self.id, step).raise_for_status()

    def end(self, **result):
        self.stage.workload(self.id).post("result", json=result).raise_for_status()
        self.stage.reconcile()

    def pause(self):
        revisions.request_pause(self.stage.platform, self.tenant_id, self.id)
        self.stage.pause(self.id)

    def resume(self):
        revisions.request_resume(self.stage.platform, self.tenant_id, self.id, None)
        self.stage.reconcile()

    def cancel(self):
        jobs.request_cancel(self.stage.platform, self.tenant_id, self.id)
        self.stage.reconcile()


@pytest.mark.parametrize(("compute", "first", "second"), [("shared", 10, 3), ("dedicated", 11, 4)])
def test_each_attempt_pays_for_the_gpus_that_its_replica_started_with(stage, compute, first, second):
    job = Job(stage, gpus=4, compute=compute)
    stage.platform.settings.training_cpu_ranks = 1
    stage.platform.settings.training_pool_idle_seconds = 0
    stage.observe_seconds(job.id, 10.5)
    job.checkpoint(1)
    job.pause()
    assert (job.shown["gpus"], job.spent) == (4, 4 * first * SECOND)
    job.resume()
    stage.observe_seconds(job.id, 3.5)
    stage.finish(job.id)
    (line,) = job.client.get("/v1/usage").json()["data"]
    assert (job.shown["gpus"], line["quantity"], job.spent) == (1, 4 * first + second, (4 * first + second) * SECOND)
    assert job.messages("GPU") == [
        "The job trains on 4 GPUs, so each of its seconds is billed as 4.",
        "The job trains on one GPU from now on.",
    ]


def test_a_budget_counts_every_gpu_and_the_runner_gets_none(stage):
    job = Job(stage, gpus=4)
    assert stage.compute.workloads[stage.attempt(job.id).id].gpus.count == 1
    job.client.patch(job.path, json={"budget_micros": 40 * SECOND}).raise_for_status()
    for seconds, paused_for in [(9.9, None), (10, "budget")]:
        job.share(seconds)
        stage.reconcile()
        assert job.shown["paused_for"] == paused_for


@pytest.mark.long
def test_a_replica_of_the_previous_release_takes_no_more_jobs(stage):
    old = Job(stage)
    stage.change(AttemptRow, stage.replica(old.id).id, gpus=None)
    assert stage.replica(Job(stage).id).id != stage.replica(old.id).id


ENDINGS = {
    "pause": Job.pause,
    "preemption": lambda job: job.end(preempted=True),
    "crash": lambda job: job.stage.crash(job.id),
    "our failure": lambda job: job.end(error={"code": "gpu_unavailable", "message": "m"}),
    "its own failure": lambda job: job.end(error={"code": "grader_failed", "message": "m"}),
    "cancellation": Job.cancel,
}


@pytest.mark.parametrize(
    ("ending", "pays_for_all"),
    [
        ("pause", False),
        ("crash", False),
        ("cancellation", True),
        pytest.param("preemption", False, marks=pytest.mark.long),
        pytest.param("our failure", False, marks=pytest.mark.long),
        pytest.param("its own failure", True, marks=pytest.mark.long),
    ],
)
def test_work_ahead_is_paid_for_only_if_the_tenant_ends_the_job(stage, ending, pays_for_all):
    job = Job(stage, gpus=2, max_staleness=1)
    job.judge(10, step=2)
    job.judge(1, step=1)
    job.report(1)
    job.judge(100, step=3)
    job.judge(10, step=2)
    job.report(2)
    job.judge(1000, step=4)
    job.share(9, saved=5)
    job.checkpoint(2)
    ENDINGS[ending](job)
    assert job.spent == (2 * 9 * SECOND + 1121 if pays_for_all else 2 * 5 * SECOND + 21)


@pytest.mark.long
def test_steps_that_are_run_again_are_paid_for_once(stage):
    job = Job(stage, max_staleness=2, max_steps=2)
    job.judge(1, step=1)
    job.judge(10, step=2)
    job.report(1)
    job.share(5, saved=3)
    job.checkpoint(1)
    job.pause()
    job.resume()
    job.judge(10, step=2)
    job.report(2)
    job.share(2, saved=2)
    stage.finish(job.id)
    assert job.spent == 5 * SECOND + 11


@pytest.mark.long
def test_a_first_validation_is_paid_for_without_the_work_beside_it(stage):
    job = Job(stage, max_staleness=1)
    job.judge(1, step=0)
    job.judge(10, step=1)
    job.share(7)
    work = {"validation": ROUND | {"pool_sampling_seconds": 3}, "other_seconds": 0, "first": True}
    event = {"key": "metrics-0", "type": "metrics", "message": "m", "data": {"step": 0}, "work": work}
    stage.workload(job.id).post("events", json=event).raise_for_status()
    job.pause()
    assert job.spent == 3 * SECOND + 1


def test_a_runner_is_not_believed_about_work_further_ahead_than_it_may_run(stage):
    job = Job(stage, max_staleness=1, max_steps=6)
    for step in range(1, 5):
        job.judge(10 ** (step - 1), step=6)
        job.share(10 * step)
        job.report(step)
    job.checkpoint(4)
    job.pause()
    assert job.spent == 20 * SECOND + 11  # all that it had used when it reported step 2
    job.resume()
    job.share(7)
    job.report(5, 6)
    stage.finish(job.id)
    assert job.spent == 27 * SECOND + 11  # nothing is ahead of the last step


@pytest.mark.parametrize(("kept", "explained"), [(7, True), pytest.param(10, False, marks=pytest.mark.long)])
def test_a_job_that_work_ahead_took_to_its_budget_stays_paused_and_says_what_is_left(stage, kept, explained):
    job = Job(stage, max_staleness=2)
    job.client.patch(job.path, json={"budget_micros": 10 * SECOND}).raise_for_status()
    job.judge(SECOND, step=2)
    job.share(9)
    stage.reconcile()
    job.report(1)
    job.share(11, saved=kept)
    job.checkpoint(1)
    stage.pause(job.id)
    stage.reconcile()
    shown = job.shown
    assert (shown["status"], shown["paused_for"], shown["spent_micros"]) == ("paused", "budget", kept * SECOND)
    assert len(job.messages("reached its budget with $0.0005 of work")) == explained
    assert shown["blocked_by"] == (None if explained else "budget")


@pytest.mark.long
def test_a_pause_discards_what_was_reported_of_later_steps_so_that_nothing_rescores_or_forks_it(stage):
    job = Job(stage, max_staleness=2)
    early = {"key": "printed-3", "message": "The old grader printed this.", "data": {"step": 3}}
    stage.report(job.id, 1, [("kept", 1)])
    stage.workload(job.id).post("events", json=early).raise_for_status()
    stage.report(job.id, 2, [("kept", 1)])
    stage.report(job.id, 3, [("ahead", 1)])
    job.checkpoint(2)
    job.pause()
    assert [each["answer"] for each in job.client.get(f"{job.path}/rollouts").json()["data"]] == ["kept"] * 2
    assert (job.shown["step"], job.messages("old grader")) == (2, [])
    assert job.client.post(f"{job.path}/fork", json={"step": 3}).status_code == 404


@pytest.mark.long
def test_max_staleness_is_carried_by_forks_and_refused_where_nothing_is_sampled(stage):
    job = Job(stage, max_staleness=2)
    changes = [{}, {"hyperparameters": {"max_staleness": 0}}]
    forks = [job.client.post(f"{job.path}/fork", json=body).raise_for_status().json() for body in changes]
    assert [stage.job(fork["id"]).max_staleness for fork in forks] == [2, 0]
    stale = {"model": tasks.MODEL, "hyperparameters": {"max_staleness": 1}}
    for path, body in [
        ("fine_tuning/jobs", {"training_file": job.shown["training_file"]}),
        ("trainers", {"name": "t"}),
    ]:
        refused = job.client.post(f"/v1/{path}", json=stale | body)
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "max_staleness")
