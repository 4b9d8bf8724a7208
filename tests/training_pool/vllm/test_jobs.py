"""A whole asynchronous job, whose samplers are a real vLLM with a process of their own standing for a GPU."""

import pytest

from tests.support import tasks, tiny
from tests.support.server import Server
from tests.support.vllm_pool import VLLM


@pytest.mark.long
@pytest.mark.timeout(1500)
def test_a_job_samples_ahead_on_its_samplers_own_gpu(tmp_path):
    entry = tiny.build(tmp_path / "model", head_size=32).model_copy(update={"learning_rate": 3e-3})
    settings = {"rollouts": "vllm", "vllm_command": VLLM, "training_cpu_ranks": 2, "sampler_gpus": 1}
    with Server(tmp_path / "data", entry, **settings) as server:
        tenant = server.tenant()
        job = tenant.sdk.jobs.wait(tasks.start(tenant, max_steps=5, max_staleness=2), timeout=1400)
        assert job.status == "succeeded", job.error
        assert "slower sampler" not in str(tenant.sdk.jobs.events(job))
        steps = [step for step in tenant.metrics(job) if step["step"]]
    assert [step["step"] for step in steps] == [1, 2, 3, 4, 5]
    assert all(step["max_staleness"] <= 2 for step in steps)
    assert 0 < steps[0]["sampler_mismatch"] < 0.05  # it has vLLM's logprobs, from the weights that it learns on
