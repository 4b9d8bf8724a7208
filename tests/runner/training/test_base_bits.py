"""Jobs whose base model is held in fewer bits, through a real server."""

import statistics

import pytest

from tests.support import tasks
from tests.support.asking import logprobs

pytestmark = [pytest.mark.services, pytest.mark.long]


def rewards(tenant, job):
    return [step["train_mean_reward"] for step in tenant.metrics(job) if "train_mean_reward" in step]


def test_a_job_in_4_bits_learns_resumes_exactly_and_forks_with_or_without_its_bits(tenant):
    jobs = tenant.sdk.jobs
    settings = {"base_bits": 4, "max_steps": 16, "batch_size": 8}
    whole = jobs.wait(tasks.start(tenant, **settings), timeout=200)
    assert statistics.fmean(rewards(tenant, whole)[-4:]) > statistics.fmean(rewards(tenant, whole)[:4]) + 0.05
    assert any("quantised weights" in event.message for event in jobs.events(whole))
    assert logprobs(tenant, whole.fine_tuned_model) != logprobs(tenant, tasks.MODEL)

    paused = jobs.wait(tasks.start(tenant, review_every=8, **settings), timeout=200)
    assert (paused.status, paused.step) == ("paused", 8)
    resumed = jobs.wait(jobs.resume(paused), timeout=200)
    assert rewards(tenant, resumed) == rewards(tenant, whole)

    forks = [jobs.fork(whole, max_steps=1, **changes) for changes in ({}, {"base_bits": 16})]
    assert [jobs.wait(fork, timeout=200).hyperparameters.get("base_bits") for fork in forks] == [4, None]


def test_a_supervised_job_in_8_bits_has_nearly_the_loss_of_one_in_full(tenant):
    rows = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "bcd"}]}] * 8
    options = {"model": tasks.MODEL, "data": rows, "method": "supervised", "max_steps": 1, "seed": 1}
    assert tenant.sdk.jobs.estimate(model=tasks.MODEL, data=rows, method="supervised", base_bits=8).steps == 1
    jobs = [tenant.sdk.jobs.wait(tenant.sdk.jobs.create(**options, base_bits=bits), timeout=200) for bits in (8, 16)]
    rounded, full = (tenant.metrics(job)[-1]["train_loss"] for job in jobs)
    assert 0 < abs(rounded - full) < 0.01 * full
