"""A rescoring with the job's own grader changes no score."""

import json

import pytest

from tests.support import tasks

BY_STEP = "def reward(completions, trainer_state, **_):\n    return [trainer_state.global_step] * len(completions)"


@pytest.mark.services
@pytest.mark.long_on("postgres")
def test_each_group_is_rescored_at_its_own_step_and_a_failed_episode_stays_failed(stage):
    client = stage.tenant()
    job = stage.admit(stage.submit(client))
    stage.report(job, 1, [("a", 0)])
    stage.report(job, 2, [("a", 1)])
    failed = {"answer": "a", "score": None, "token_ids": [1], "error": "It is down.", "environment_failed": True}
    group = {"step": 3, "split": "training", "place": 0, "line": 1, "item": json.dumps(tasks.rows(1)[0])}
    stage.workload(job).post("rollouts", json={"groups": [{**group, "samples": [failed]}]}).raise_for_status()
    rescoring = client.post(f"/v1/fine_tuning/jobs/{job}/rescore", json={"grader": tasks.python(BY_STEP)}).json()
    assert (rescoring["samples"], rescoring["changed"], rescoring["errors"]) == (3, 0, 1)
