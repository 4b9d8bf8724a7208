"""What uses a file, and when its columns may still change."""

from tests.support import tasks
from tunery.continuous.tables import ScheduleRow
from tunery.evaluations.tables import EvaluationRow
from tunery.trainer_jobs.jobs.references import set_holds
from tunery.trainer_jobs.jobs.tables import JobRow


def upload(client):
    return client.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": ("a.csv", "ask\na\n")}).json()["id"]


def name_column(client, file_id, user="ask"):
    return client.post(f"/v1/files/{file_id}", json={"columns": {"user": user}})


def uses(client, file_id):
    return [(use["id"], use["needs_file"]) for use in client.get(f"/v1/files/{file_id}/uses").json()["data"]]


def test_a_file_keeps_its_columns_once_a_job_has_accepted_its_rows(stage):
    client = stage.tenant()
    job_id = stage.admit(stage.submit(client))
    file_id = stage.job(job_id).training_file_id
    assert uses(client, file_id) == [(job_id, True)]
    stage.change(JobRow, job_id, status="succeeded", finished_at=1)
    assert uses(client, file_id) == [(job_id, False)]
    assert name_column(client, file_id).json()["error"]["code"] == "in_use"
    assert client.post(f"/v1/files/{file_id}", json={"columns": {}}).status_code == 200  # this changes nothing
    client.delete(f"/v1/fine_tuning/jobs/{job_id}").raise_for_status()
    assert (uses(client, file_id), name_column(client, file_id).status_code) == ([], 409)


def test_a_job_that_ended_before_it_accepted_the_rows_leaves_the_columns_open(stage):
    client = stage.tenant()
    job_id = stage.submit(client)
    file_id = stage.job(job_id).training_file_id
    assert name_column(client, file_id).status_code == 409
    stage.change(JobRow, job_id, status="failed")
    assert name_column(client, file_id).json()["columns"]["user"] == "ask"


def test_tasks_evaluations_and_schedules_count_as_uses(stage):
    client = stage.tenant()
    first, second = upload(client), upload(client)
    grader = tasks.python(tasks.LETTERS)
    both = [
        {"name": name, "training_file": file_id, "grader": grader} for name, file_id in (("a", first), ("b", second))
    ]
    body = {"model": tasks.MODEL, "method": {"type": "reinforcement", "reinforcement": {"tasks": both}}}
    job_id = client.post("/v1/fine_tuning/jobs", json=body).raise_for_status().json()["id"]
    owner = {"tenant_id": stage.job(job_id).tenant_id, "key_id": "key", "settings": {}}
    with stage.platform.db.write() as session:
        session.add(ScheduleRow(**owner, id="schedule", alias="live"))
        session.add(EvaluationRow(**owner, id="evaluation", file_id=second, status="succeeded", total_rows=1))
        set_holds(session, "schedule", [second])
    assert uses(client, second) == [("schedule", True), (job_id, True), ("evaluation", False)]
    stage.change(JobRow, job_id, status="succeeded")
    with stage.platform.db.write() as session:
        set_holds(session, "schedule")
        set_holds(session, job_id)
    assert uses(client, second) == [("evaluation", False), (job_id, False)]
    assert (name_column(client, first).status_code, name_column(client, second).status_code) == (200, 409)
