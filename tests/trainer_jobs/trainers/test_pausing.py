"""A trainer that is asked to pause takes no step until it is resumed."""

import pytest

from tests.trainer_jobs.trainers.test_trainers import Staged
from tunery.trainer_jobs.review import revisions


@pytest.mark.long_on("postgres")
def test_an_idle_trainer_can_be_paused(stage):
    trainer = Staged(stage)
    paused = trainer.client.post(f"/v1/fine_tuning/jobs/{trainer.job}/pause").json()
    assert (paused["status"], paused["paused_for"]) == ("paused", "request")
    assert trainer.send().json()["error"]["code"] == "paused"
    revisions.request_resume(stage.platform, stage.job(trainer.job).tenant_id, trainer.job, None)
    assert trainer.send().status_code == 200


@pytest.mark.services
@pytest.mark.long_on("postgres")
def test_a_step_that_fails_neither_counts_nor_calls_off_a_pause(stage):
    trainer = Staged(stage)
    trainer.send()
    stage.report(trainer.job, 1)
    revisions.request_pause(stage.platform, stage.job(trainer.job).tenant_id, trainer.job)
    stage.workload(trainer.job).post("result", json={"error": {"code": "invalid_input", "message": "m"}})
    stage.reconcile()
    assert (stage.job(trainer.job).step, trainer.send().json()["error"]["code"]) == (0, "paused")
