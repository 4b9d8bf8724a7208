"""Step 0 of a trainer is the model that it started from, which that name must not delete."""

from tests.support import tasks
from tunery.trainer_jobs.jobs.tables import JobRow


def test_step_zero_is_refused_as_the_model_that_the_trainer_started_from(stage):
    client = stage.tenant()
    stage.finish(job_id := stage.admit(stage.submit(client)))
    tuned = stage.job(job_id).fine_tuned_model
    for name, start in [("a", tasks.MODEL), ("b", tuned)]:
        trainer = client.post("/v1/trainers", json={"name": name, "model": start}).raise_for_status().json()
        stage.change(JobRow, trainer["job_id"], status="failed", finished_at=1)  # so that it holds its model no more
        refusal = client.delete(f"/v1/models/trainer:{name}:step0")
        assert refusal.status_code == 400
        assert f"is {start}, which the trainer started from" in refusal.json()["error"]["message"]
    assert client.get(f"/v1/models/{tuned}").status_code == 200
    assert client.delete("/v1/models/trainer:unknown:step0").status_code == 404
