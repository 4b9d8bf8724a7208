"""Recipes, supervised jobs and jobs of several tasks, with the test playing the runner."""

import io
import json

import pytest

from tests.support import tasks
from tunery.schemas.graders import Length
from tunery.trainer_jobs.review import revisions

SHORT, LONG = {"type": "length", "max_words": 1}, {"type": "length", "max_words": 9}
FLAT = {"train_samples": 2, "train_groups": 1, "groups_without_signal": 1}
JOBS = "/v1/fine_tuning/jobs"


@pytest.fixture
def client(stage):
    return stage.tenant()


def upload(client):
    return client.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": io.BytesIO(b"{}")}).json()["id"]


def two_tasks(client, **changes):
    first = {"name": "a", "training_file": upload(client), "grader": SHORT}
    second = {
        "name": "b",
        "training_file": upload(client),
        "validation_file": upload(client),
        "grader": LONG,
        "weight": 3,
    }
    reinforcement = {"tasks": [first, second | changes], "hyperparameters": {"max_steps": 10, "lora_rank": 2}}
    return {"model": tasks.MODEL, "method": {"type": "reinforcement", "reinforcement": reinforcement}}


def supervised(client, **hyperparameters):
    method = {"type": "supervised", "supervised": {"hyperparameters": hyperparameters}}
    return {"model": tasks.MODEL, "training_file": upload(client), "method": method}


def test_a_recipe_brings_its_defaults_and_a_fork_to_another_leaves_them(stage, client):
    def own(job):
        return [job["hyperparameters"][name] for name in ("sampling_rounds", "overlong_tokens", "updates_per_step")]

    job = stage.submit(client, recipe="dapo", max_completion_tokens=50)
    assert own(client.get(f"{JOBS}/{job}").json()) == [3, 10, 1]
    assert own(client.post(f"{JOBS}/{job}/fork", json={"hyperparameters": {"recipe": "gspo"}}).json()) == [1, 0, 2]
    chosen = stage.submit(client, recipe="gspo", updates_per_step=4)
    assert own(client.post(f"{JOBS}/{chosen}/fork", json={"hyperparameters": {"recipe": "grpo"}}).json()) == [1, 0, 4]
    shorter = {"hyperparameters": {"max_completion_tokens": 5}}
    assert own(client.post(f"{JOBS}/{job}/fork", json=shorter).json()) == [3, 1, 1]
    chosen = stage.submit(client, recipe="dapo", max_completion_tokens=50, overlong_tokens=20)
    refused = client.post(f"{JOBS}/{chosen}/fork", json=shorter)
    assert refused.json()["error"]["param"] == "overlong_tokens"


def test_a_supervised_job_has_no_grader_and_its_best_checkpoint_has_the_least_loss(stage, client):
    assert client.post(JOBS, json=supervised(client, group_size=4)).json()["error"]["param"] == "group_size"
    created = client.post(JOBS, json=supervised(client, max_steps=9, lora_rank=2, keep_checkpoints=1)).json()
    assert created["method"]["supervised"]["hyperparameters"] == created["hyperparameters"]
    assert (created["hyperparameters"]["batch_size"], "recipe" in created["hyperparameters"]) == (8, False)
    job = stage.admit(created["id"])
    for step, loss in [(1, 2.0), (2, 0.5), (3, 0.9), (4, 1.0)]:
        stage.checkpoint(job, step, metrics={"full_valid_loss": loss})
    assert client.get(f"{JOBS}/{job}").json()["best_model"].endswith("step-2")
    assert [each["step_number"] for each in client.get(f"{JOBS}/{job}/checkpoints").json()["data"]] == [4, 2]
    for action in ("resume", "fork", "rescore"):
        assert "has no grader" in client.post(f"{JOBS}/{job}/{action}", json={"grader": SHORT}).text
    forked = client.post(f"{JOBS}/{job}/fork").json()
    assert (forked["method"]["type"], forked["hyperparameters"]["max_steps"]) == ("supervised", 5)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"name": "a"}, "a name of its own"),
        ({"name": "../b"}, "letters, digits"),
        ({"weight": 0}, "tasks[1].weight"),
        ({"training_file": "file-absent"}, "tasks.b.training_file"),
        ({"validation_file": None, "evaluation_grader": SHORT}, "tasks.b.evaluation_grader"),
    ],
)
def test_a_faulty_task_is_named(client, changes, problem):
    assert problem in client.post(JOBS, json=two_tasks(client, **changes)).text


def test_nothing_given_beside_the_tasks_is_silently_ignored(client):
    body = two_tasks(client)
    for name in ("training_file", "validation_file"):
        assert f"{name}: each of the tasks" in client.post(JOBS, json=body | {name: upload(client)}).text
    body["method"]["reinforcement"]["grader"] = SHORT
    assert client.post(JOBS, json=body).json()["error"]["param"] == "method.reinforcement.grader"


def test_an_earlier_releases_rollout_is_listed_though_its_row_has_an_invalid_function(stage, client):
    job = stage.admit(client.post(JOBS, json=two_tasks(client)).json()["id"])
    item = json.dumps(tasks.rows(1, functions=[{"name": "no spaces allowed", "parameters": {}}])[0])
    samples = [{"answer": "Yes", "score": 0, "token_ids": [1]}]
    group = {"step": 1, "split": "training", "place": 0, "line": 1, "item": item, "task": "a", "samples": samples}
    stage.workload(job).post("rollouts", json={"groups": [group]}).raise_for_status()
    (rollout,) = client.get(f"{JOBS}/{job}/rollouts").json()["data"]
    assert (rollout["prompt"], rollout["tool_calls"]) == ("row 0", [])


def test_each_task_has_its_own_files_alarms_rollouts_and_revisions(stage, client):
    job = stage.admit(client.post(JOBS, json=(body := two_tasks(client))).json()["id"])
    second, workload = body["method"]["reinforcement"]["tasks"][1], stage.workload(job)
    assert workload.get("inputs/tasks.b.validation_file").content == b"{}"
    group = {"step": 5, "split": "training", "line": 1, "item": json.dumps(tasks.rows(1)[0])}
    groups = [
        group | {"place": at, "task": name, "samples": [{"answer": f"by {name}", "score": 0, "token_ids": [1]}]}
        for at, name in enumerate("ab")
    ]
    workload.post("rollouts", json={"groups": groups}).raise_for_status()
    for step in range(1, 6):
        stage.report(job, step, tasks={"a": FLAT | {"groups_without_signal": 0}, "b": FLAT})
    (alarm,) = [each for each in client.get(f"{JOBS}/{job}/events").json()["data"] if "alarm" in each["data"]]
    assert (alarm["data"]["task"], [each["answer"] for each in alarm["data"]["examples"]]) == ("b", ["by b"])
    assert [each["answer"] for each in client.get(f"{JOBS}/{job}/rollouts?task=a").json()["data"]] == ["by a"]
    assert client.get(f"{JOBS}/{job}/rollouts?task=c").json()["error"]["param"] == "task"
    workload.post("rollouts", json={"groups": groups[:1]}).raise_for_status()  # the step is run again, with fewer
    assert len(client.get(f"{JOBS}/{job}/rollouts").json()["data"]) == 1
    assert "name one of the job's: a, b" in client.post(f"{JOBS}/{job}/rescore", json={"grader": LONG}).text
    assert client.post(f"{JOBS}/{job}/rescore", json={"grader": LONG, "task": "a"}).json()["samples"] == 1

    tenant_id = stage.job(job).tenant_id
    revisions.request_pause(stage.platform, tenant_id, job)
    stage.checkpoint(job, 5)
    stage.pause(job)
    revisions.request_resume(stage.platform, tenant_id, job, {"b": Length(type="length", max_words=4)})
    stage.reconcile()
    assert [task["grader"]["max_words"] for task in stage.workload(job).get("spec").json()["tasks"]] == [1, 4]
    assert list(stage.job(job).history) == ["a"]
    assert client.delete(f"/v1/files/{second['validation_file']}").status_code == 409
    forked = client.post(f"{JOBS}/{job}/fork", json={"grader": LONG, "task": "a"}).json()["method"]["reinforcement"]
    assert [(task["grader"]["max_words"], task["weight"]) for task in forked["tasks"]] == [(9, 1), (4, 3)]
    assert stage.job(job).grader["graders"]["a"]["max_words"] == 1
