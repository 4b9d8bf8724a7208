"""A job gives back the request that it was made with."""

import pytest
from sqlalchemy import update

from tests.continuous.test_schedules import StagedSchedule
from tests.support import tasks
from tests.trainer_jobs.jobs.test_stored_request import JOBS, SHAPES, client, full_request, uploader  # noqa: F401
from tunery.trainer_jobs.jobs.tables import JobRow

pytestmark = [pytest.mark.services, pytest.mark.long_on("postgres")]


def request_of(tenant, job_id):
    return tenant.get(f"{JOBS}/{job_id}/request").raise_for_status().json()


def settings_of(tenant, job_id):
    body = request_of(tenant, job_id)
    return body["method"]["reinforcement"]["hyperparameters"], body["seed"]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_jobs_request_starts_an_equal_job(client, shape):  # noqa: F811
    first = client.post(JOBS, json=full_request(shape, uploader(client))).raise_for_status().json()
    second = client.post(JOBS, json=request_of(client, first["id"])).raise_for_status().json()
    assert second["id"] != first["id"]
    assert second | {"id": None, "created_at": None} == first | {"id": None, "created_at": None}


def test_a_default_is_returned_only_if_it_was_given(stage):
    tenant = stage.tenant()
    job = stage.submit(tenant, recipe="dapo", group_size=8)
    assert settings_of(tenant, job) == ({"recipe": "dapo", "group_size": 8, "max_steps": 10}, None)


def test_a_fork_returns_what_its_parent_was_given_and_its_changes_but_not_the_steps_that_were_left(stage):
    tenant = stage.tenant()
    job = stage.admit(stage.submit(tenant, max_steps=None, n_epochs=2))
    fork = tenant.post(f"{JOBS}/{job}/fork", json={"hyperparameters": {"kl_coef": 0.5}}).json()
    assert fork["hyperparameters"]["max_steps"]
    assert settings_of(tenant, fork["id"]) == ({"n_epochs": 2, "kl_coef": 0.5}, None)


def test_a_job_of_an_earlier_release_returns_what_differs_from_the_defaults(stage):
    tenant = stage.tenant()
    asked = {"recipe": "dapo", "lora_rank": 4, "max_completion_tokens": 50, "compute_multiplier": 2, "max_steps": 10}
    job = stage.submit(tenant, **asked)
    with stage.platform.db.write() as session:
        session.exec(update(JobRow).values(given=None))
    assert settings_of(tenant, job) == (asked, stage.job(job).seed)


@pytest.mark.long
def test_a_schedules_job_starts_again_without_its_cycles_label(stage):
    schedule = StagedSchedule(stage)
    schedule.traffic(150)
    body = request_of(schedule.client, schedule.cycle["job_id"])
    again = schedule.client.post(JOBS, json=body).raise_for_status().json()
    assert (again["metadata"], again["hyperparameters"]["max_steps"]) == (None, 1)


def test_a_trainers_job_returns_its_model_and_settings_for_a_reinforcement_job(stage):
    tenant = stage.tenant()
    body = {"name": "mine", "model": tasks.MODEL, "hyperparameters": {"lora_rank": 4}}
    request = request_of(tenant, tenant.post("/v1/trainers", json=body).json()["job_id"])
    assert (request["model"], request["training_file"]) == (tasks.MODEL, None)
    assert request["method"] == {"type": "reinforcement", "reinforcement": {"hyperparameters": {"lora_rank": 4}}}
