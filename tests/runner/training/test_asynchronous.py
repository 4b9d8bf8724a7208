"""Whole jobs that run ahead of their learner. Their grader is a service that holds back the rows a test names."""

import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import desk, tasks, tiny
from tests.support.server import eventually
from tunery import JobFailedError
from tunery.runner.training.batches import batch_indices

STEPS = 6
ROWS = 2 * STEPS
# Gives each answer ten times its step, and a fraction that differs between answers.
REVISED = """
import zlib
def reward(completions, trainer_state, **_):
    return [10 * (trainer_state.global_step + 1) + zlib.crc32(str(each).encode()) / 2**32 for each in completions]
"""
COUNTING = """
import time
seen = []
def grade(sample, item):
    time.sleep(0.05)
    seen.append(sample)
    return len(seen)
"""


def rows_of(*steps):
    return [at for step in steps for at in batch_indices(ROWS, 2, 1, step)]


class Service:
    def __init__(self, tenant, outside):
        self.seen = set()
        self.gates = {}
        self._tenant = tenant
        self._grader = {"type": "http", "url": outside.url}
        outside.answer = self.answer

    def answer(self, body):
        at = body["item"]["at"]
        self.seen.add(at)
        if at in self.gates:
            self.gates[at].wait()
        return 200, {"score": zlib.crc32(body["sample"]["output_text"].encode()) / 2**32}

    def hold(self, step):
        """Hold back the step's first row, and return the gate that lets it go."""
        return self.gates.setdefault(rows_of(step)[0], threading.Event())

    def wait_for(self, *steps):
        eventually(lambda: self.seen >= set(rows_of(*steps)), 200)

    def start(self, **options):
        options = {"max_steps": STEPS, "group_size": 3, "max_staleness": 2, "data": tasks.rows(ROWS)} | options
        return tasks.start(self._tenant, grader=self._grader, **options)


@pytest.fixture
def service(tenant, outside):
    service = Service(tenant, outside)
    yield service
    for gate in service.gates.values():
        gate.set()


def assert_each_row_was_learned_from_once(tenant, job):
    assert [data["step"] for data in tenant.metrics(job) if data["step"]] == list(range(1, STEPS + 1))
    learned = sorted((rollout.step, rollout.item["at"]) for rollout in tenant.sdk.jobs.rollouts(job))
    assert learned == sorted((step, at) for step in range(1, STEPS + 1) for at in rows_of(step) * 3)


@pytest.mark.parametrize("recipe", ["grpo", pytest.param("gspo", marks=pytest.mark.long)])
def test_a_slow_prompt_holds_up_only_the_learner_and_staleness_stays_within_its_bound(tenant, service, recipe):
    slow = service.hold(1)
    held_out = [{"messages": [{"role": "user", "content": "held out"}], "at": None}]
    job = service.start(recipe=recipe, validation=held_out, eval_interval=2)
    service.wait_for(1, 2, 3)
    assert service.seen == {None, *rows_of(1, 2, 3)}
    assert {rollout.step for rollout in tenant.sdk.jobs.rollouts(job)} == set()
    slow.set()
    tenant.sdk.jobs.wait(job, timeout=200)

    assert_each_row_was_learned_from_once(tenant, job)
    _, *steps = tenant.metrics(job)
    assert [(data["staleness"], data["max_staleness"]) for data in steps[:3]] == [(0, 0), (1, 1), (2, 2)]
    assert all(data["max_staleness"] <= 2 and data["updated"] and data["gradient_norm"] > 0 for data in steps)
    assert steps[0]["stale_mismatch"] is None and steps[2]["stale_mismatch"] > 0
    for data in steps:
        assert 0 <= data["learner_wait_seconds"] <= data["seconds"] >= data["sampler_wait_seconds"] >= 0
    assert {rollout.staleness for rollout in tenant.sdk.jobs.rollouts(job, step=3)} == {2}
    validated = tenant.sdk.jobs.rollouts(job, split="validation")
    assert sorted((rollout.step, rollout.staleness) for rollout in validated) == [(0, 0), (2, 0), (4, 0), (6, 0)]


@pytest.mark.services
def test_a_pause_awaits_no_work_ahead_and_nothing_that_the_old_grader_scored_is_learned_later(server, tenant, service):
    current = service.hold(2)
    service.hold(3)
    job = service.start()
    service.wait_for(1, 2, 3, 4)
    with ThreadPoolExecutor(1) as thread:
        pausing = thread.submit(tenant.sdk.jobs.pause, job)
        eventually(lambda: tenant.sdk.jobs.get(job).paused_for)
        current.set()
    pausing.result()
    eventually(lambda: tenant.sdk.jobs.get(job).status == "paused", 200)
    paused_at = tenant.sdk.jobs.get(job).step
    assert paused_at <= 2 and max(rollout.step for rollout in tenant.sdk.jobs.rollouts(job)) == paused_at

    tenant.sdk.jobs.resume(job, grader=tasks.python(REVISED))
    tenant.sdk.jobs.wait(job, timeout=200)
    assert_each_row_was_learned_from_once(tenant, job)
    for rollout in tenant.sdk.jobs.rollouts(job):
        expected = (2, rollout.step) if rollout.step > paused_at else (1, 0)
        assert (rollout.grader_version, rollout.score // 10) == expected
    assert tenant.metrics(job)[paused_at]["max_staleness"] == 0


@pytest.mark.services
def test_a_runner_that_is_killed_with_work_ahead_resumes_and_reports_each_step_once(server, tenant, service):
    slow = service.hold(4)
    job = service.start(eval_interval=2)
    service.wait_for(4, 5, 6)
    eventually(lambda: len(tenant.metrics(job)) == 3 and tenant.sdk.jobs.checkpoints(job))
    (runner,) = server.workloads("tunery.runner train")
    runner.kill()
    slow.set()
    tenant.sdk.jobs.wait(job, timeout=200)
    assert "It will resume from step" in str(tenant.sdk.jobs.events(job))
    assert_each_row_was_learned_from_once(tenant, job)


@pytest.mark.long
def test_episodes_run_ahead_too(server, tenant, service, tiny_entry):
    changes = {"id": "test/ahead", "chat_template": tiny.TOOL_TEMPLATE, "context_length": 1024}
    server.add_untried(tiny_entry.model_copy(update=changes))
    slow = service.hold(1)
    job = service.start(model="test/ahead", environment=desk.python(), data=tasks.rows(ROWS, start=1, goal=3))
    service.wait_for(1, 2, 3)
    slow.set()
    tenant.sdk.jobs.wait(job, timeout=200)
    assert_each_row_was_learned_from_once(tenant, job)
    staleness = [data["max_staleness"] for data in tenant.metrics(job)]
    assert staleness[:3] == [0, 1, 2] and max(staleness) == 2


@pytest.mark.long
def test_a_runner_that_is_preempted_saves_its_last_step_and_awaits_no_grader(server, tenant, service):
    slow = service.hold(3)
    job = service.start()
    service.wait_for(3, 4, 5)
    (runner,) = server.workloads("tunery.runner train")
    runner.terminate()
    eventually(lambda: runner not in server.workloads(), 200)
    assert tenant.sdk.jobs.checkpoints(job)[0].step_number == 2
    slow.set()
    tenant.sdk.jobs.wait(job, timeout=200)
    assert_each_row_was_learned_from_once(tenant, job)


@pytest.mark.long
def test_nothing_is_sampled_past_a_review(tenant, service):
    job = service.start(review_every=2, max_staleness=4)
    eventually(lambda: tenant.sdk.jobs.get(job).status == "paused", 200)
    assert service.seen == set(rows_of(1, 2))


@pytest.mark.long
def test_a_step_that_runs_ahead_replaces_its_groups_without_signal_ahead_too(tenant, outside, service):
    slow = service.hold(1)
    without_signal = set(rows_of(2))
    asked = []

    def answer(body):
        asked.append(body["item"]["at"])
        return (200, {"score": 0}) if asked[-1] in without_signal else service.answer(body)

    outside.answer = answer
    job = service.start(max_steps=2, max_staleness=1, sampling_rounds=2)
    eventually(lambda: set(asked) - set(rows_of(1, 2)), 200)
    slow.set()
    tenant.sdk.jobs.wait(job, timeout=200)
    last = tenant.metrics(job)[-1]
    assert (last["train_groups"], last["staleness"], last["updated"]) == (4, 1, True)


@pytest.mark.long
def test_a_grader_that_always_times_out_ends_a_job_that_runs_ahead_at_its_first_step(tenant):
    endless = "import time\ndef grade(sample, item):\n    time.sleep(1000)"
    job = tasks.start(tenant, endless, batch_size=64, max_steps=50, max_staleness=4, grader_timeout_seconds=0.1)
    with pytest.raises(JobFailedError, match="failed on 32 of the last 32 samples"):
        tenant.sdk.jobs.wait(job, timeout=280)
    assert tenant.metrics(job) == []


@pytest.mark.long
def test_with_one_worker_a_grader_that_keeps_state_gets_every_answer_in_order(tenant):
    job = tasks.start(tenant, COUNTING, batch_size=8, group_size=2, max_steps=2, max_grader_workers=1)
    tenant.sdk.jobs.wait(job, timeout=200)
    scores = [rollout.score for step in (1, 2) for rollout in tenant.sdk.jobs.rollouts(job, step=step)]
    assert sorted(scores) == list(range(1, 33))
    for step in (1, 2):
        in_order = sorted(tenant.sdk.jobs.rollouts(job, step=step), key=lambda rollout: rollout.score)
        assert [rollout.item["at"] for rollout in in_order[::2]] == batch_indices(8, 8, 1, step)


@pytest.mark.long
def test_a_job_that_waits_for_its_grader_suggests_a_max_staleness_with_which_the_waits_overlap(
    tenant, outside, service
):
    lock = threading.Lock()
    waits = {}  # by row: when the wait for its score began and ended

    def answer_slowly(body):
        """Take much longer than the job took since the last score, however slow this machine is."""
        with lock:
            now = time.monotonic()
            since_last = now - max((end for _, end in waits.values() if end < now), default=now)
            _, end = waits.setdefault(body["item"]["at"], (now, now + max(1.5, 3 * since_last)))
        time.sleep(max(0, end - now))
        return service.answer(body)

    outside.answer = answer_slowly
    options = {"batch_size": 1, "group_size": 2, "max_steps": 5}
    waiting = tenant.sdk.jobs.wait(service.start(max_staleness=0, **options), timeout=280)
    (advice,) = [event for event in tenant.sdk.jobs.events(waiting) if "max_staleness=" in event.message]
    suggested = advice.data["suggested_max_staleness"]
    assert f"max_staleness={suggested} " in advice.message
    for data in tenant.metrics(waiting):
        assert data["max_staleness"] == 0 and min(data["learner_wait_seconds"], data["sampler_wait_seconds"]) > 1

    # Two steps' rows must now be with the service at once, or it scores neither.
    outside.answer = service.answer
    service.seen.clear()
    slow = service.hold(1)
    advised = tenant.sdk.jobs.fork(waiting, max_staleness=suggested)
    eventually(lambda: len(service.seen) > 1, 200)
    slow.set()
    tenant.sdk.jobs.wait(advised, timeout=200)
    assert tenant.metrics(advised)[1]["staleness"] == 1
