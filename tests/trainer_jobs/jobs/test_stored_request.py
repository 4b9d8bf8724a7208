"""Every field of a job's request is stored, returned, inherited by a fork and sent to the workload.

A new option (`tunery.schemas.job_options`) is tested here with no edit. Any other new field fails the first test.
"""

import dataclasses
import io
import subprocess
import sys

import pytest
from alembic.migration import MigrationContext
from alembic.operations import Operations
from alembic.script import ScriptDirectory

from tests.support import tasks
from tunery.catalog import service as catalog
from tunery.core.database import alembic_config
from tunery.schemas.graders import Length
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.job_options import JobOptions, ReinforcementOptions, TaskOptions
from tunery.schemas.jobs import JobRequest, Method, Reinforcement, Supervised
from tunery.schemas.tasks import Task
from tunery.sdk import job_bodies
from tunery.sdk.jobs import JobSettings
from tunery.trainer_jobs.review import revisions

JOBS = "/v1/fine_tuning/jobs"
SHAPES = ("one task", "several tasks", "supervised", "an environment")
GROUPS = (JobOptions, ReinforcementOptions, TaskOptions)
MODEL = "test/tools"
# Workloads of the release before options existed refuse a spec with any other field.
OLD_SPEC_FIELDS = """
    base_model tasks hyperparameters seed files warm_start total_steps checkpoint_step trained_tokens checkpoint_seconds
    allow_unconfined_graders restarted vllm_command longest_prompt external memory_bytes
"""
OLD_TASK_FIELDS = "name training_file validation_file grader evaluation_grader environment weight"


@pytest.fixture
def client(stage):
    with stage.platform.db.read() as session:
        entry = catalog.get(session, tasks.MODEL)
    catalog.add(stage.platform, entry.model_copy(update={"id": MODEL, "tool_parser": "hermes"}))
    return stage.tenant()


def examples(*groups):
    return {name: field.examples[0] for group in groups for name, field in group.model_fields.items()}


def full_request(shape, new_file):
    """Return a request of one of the `SHAPES`. Each field differs from its default in at least one shape."""

    def files(validated=True):
        return {"training_file": new_file(), "validation_file": new_file() if validated else None}

    task = {
        "grader": {"type": "length", "max_words": 1},
        "evaluation_grader": {"type": "length", "max_words": 2},
        **examples(TaskOptions),
    }
    if shape == "an environment":
        del task["response_format"]  # it would be refused beside the environment
        task["environment"] = {"type": "python", "source": "class Environment: ...", "max_turns": 3}
    details = {"hyperparameters": {"max_steps": 10}}
    request = {
        "model": MODEL,
        "hyperparameters": {"lora_rank": 2},
        "suffix": "mine",
        "seed": 7,
        "metadata": {"team": "a"},
        "integrations": [],
        "budget_micros": 10**9,
        **examples(JobOptions),
    }
    if shape == "supervised":
        del request["validation_share"]  # it would be refused beside the validation file
        return request | files() | {"method": {"type": "supervised", "supervised": details}}
    details |= examples(ReinforcementOptions)
    if shape != "several tasks":
        request |= files(validated=False)
        details |= task
    else:
        details["tasks"] = [
            {"name": "a", "weight": 2, **files(), **task},
            {"name": "b", "weight": 2, "training_file": new_file(), **task},
        ]
    return request | {"method": {"type": "reinforcement", "reinforcement": details}}


def uploader(client):
    def new_file():
        return client.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": io.BytesIO(b"{}")}).json()["id"]

    return new_file


def assert_contains(actual, expected, path=""):
    """Assert that `actual` has all that `expected` has. Its objects may have more fields."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert name in actual, f"{path}.{name} was lost"
            assert_contains(actual[name], value, f"{path}.{name}")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, f"{path}[{index}]")
    else:
        assert actual == expected, path


def expected_spec(request):
    """Return what the spec must say of a request. The fields that are dropped here are of no use to a workload."""
    for_the_server = ("model", "method", "suffix", "metadata", "integrations", "budget_micros")
    spec = {name: value for name, value in request.items() if name not in for_the_server}
    files = {name: spec.pop(name) for name in ("training_file", "validation_file") if name in spec}
    details = dict(request["method"][request["method"]["type"]])
    spec["hyperparameters"] = spec["hyperparameters"] | details.pop("hyperparameters")
    if single_task := {name: details.pop(name) for name in Task.model_fields if name in details}:
        details["tasks"] = [single_task | files]
    return spec | details | {"files": {name: {} for name, file_id in files.items() if file_id}}


def test_the_requests_here_set_every_field():
    one, several, supervised, agent = (full_request(shape, lambda: "file") for shape in SHAPES)
    advice = "Declare a new field in tunery/schemas/job_options.py, or carry it by hand and add it to full_request."
    assert set(one) == set(JobRequest.model_fields), advice
    assert {*one["method"], *supervised["method"]} == set(Method.model_fields), advice
    assert {*one["method"]["reinforcement"], *agent["method"]["reinforcement"], "tasks"} == set(
        Reinforcement.model_fields
    ), advice
    assert set(supervised["method"]["supervised"]) == set(Supervised.model_fields), advice
    assert {*several["method"]["reinforcement"]["tasks"][0], "environment"} == set(Task.model_fields), advice


@pytest.mark.parametrize("shape", SHAPES)
def test_every_field_is_returned_inherited_by_a_fork_and_sent_to_the_workload(stage, client, shape):
    request = full_request(shape, uploader(client))
    expected_job = {"user_provided_suffix" if name == "suffix" else name: value for name, value in request.items()}
    job = client.post(JOBS, json=request).raise_for_status().json()["id"]
    fork = client.post(f"{JOBS}/{job}/fork").raise_for_status().json()["id"]
    for job_id in (job, fork):
        assert_contains(client.get(f"{JOBS}/{job_id}").json(), expected_job)
        stage.reconcile()
        assert_contains(stage.workload(job_id).get("spec").json(), expected_spec(request))
        stage.admit(job_id)


def test_a_job_that_uses_no_option_has_the_spec_that_earlier_workloads_accept(stage, client):
    job = stage.admit(stage.submit(client))
    spec = stage.workload(job).get("spec").json()
    assert (list(spec), list(spec["tasks"][0])) == (OLD_SPEC_FIELDS.split(), OLD_TASK_FIELDS.split())
    assert stage.job(job).options == {}


def test_a_tasks_option_is_refused_beside_the_tasks(client):
    for name, value in examples(TaskOptions).items():
        request = full_request("several tasks", uploader(client))
        request["method"]["reinforcement"][name] = value
        assert f"{name}: each of the tasks has its own" in client.post(JOBS, json=request).text


def test_each_option_has_its_own_name_and_an_example_that_is_not_its_default():
    fields = [item for group in GROUPS for item in group.model_fields.items()]
    assert len(dict(fields).keys() - Hyperparameters.model_fields.keys()) == len(fields)
    assert all(field.exclude_if and not field.exclude_if(field.examples[0]) for _, field in fields)


def test_the_sdk_offers_each_option():
    assert JobSettings.__annotations__.keys() - Hyperparameters.model_fields.keys() == examples(*GROUPS).keys()
    assert {field.name for field in dataclasses.fields(job_bodies.Task)} >= examples(TaskOptions).keys()


WITH_NEW_OPTIONS = """
import sys, pytest
from pydantic import BaseModel, Field
from tunery.schemas import job_options
from tunery.schemas.job_options import option

class Format(BaseModel):
    definition: dict = Field(alias="schema")

class JobOptions(job_options.JobOptions):
    new_share: float = option(0.0, example=0.1)

class ReinforcementOptions(job_options.ReinforcementOptions):
    new_format: Format | None = option(None, example={"schema": {"const": None}})

class TaskOptions(job_options.TaskOptions):
    new_limit: int | None = option(5, example=None)
    new_task_format: Format | None = option(None, example={"schema": {}})

for group in (JobOptions, ReinforcementOptions, TaskOptions):
    setattr(job_options, group.__name__, group)
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.long
def test_new_options_are_carried_with_no_edit_but_their_declaration(tmp_path):
    """Runs this file again, in a process that has declared new options of each kind."""
    selection = ["-m", "not services", "-k", "not the_sdk_offers", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    run = subprocess.run([sys.executable, "-c", WITH_NEW_OPTIONS, __file__, *selection], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_jobs_of_every_shape_read_the_same_after_the_migration_that_added_options(stage, client):
    requests = [full_request(shape, uploader(client)) for shape in SHAPES]
    jobs = [client.post(JOBS, json=request).json()["id"] for request in requests]
    revised = stage.admit(jobs[0])
    tenant_id = stage.job(revised).tenant_id
    revisions.request_pause(stage.platform, tenant_id, revised)
    stage.pause(revised)
    revisions.request_resume(stage.platform, tenant_id, revised, {None: Length(type="length", max_words=4)})
    client.post(f"{JOBS}/{revised}/fork").raise_for_status()
    client.post("/v1/trainers", json={"name": "mine", "model": MODEL}).raise_for_status()
    with stage.platform.db.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE jobs SET options = '{}'")
    before = client.get(JOBS).json()["data"]

    with stage.platform.db.engine.begin() as connection, Operations.context(MigrationContext.configure(connection)):
        connection.exec_driver_sql("ALTER TABLE jobs DROP COLUMN options")
        ScriptDirectory.from_config(alembic_config(connection)).get_revision("0011").module.upgrade()
    assert len(before) == len(SHAPES) + 2 and client.get(JOBS).json()["data"] == before
