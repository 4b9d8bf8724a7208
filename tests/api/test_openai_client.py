"""OpenAI's own Python client drives files, jobs and models unchanged."""

import json

import openai
import pytest

from tests.support import tasks
from tests.support.server import eventually

CONTENT = "".join(json.dumps(row) + "\n" for row in tasks.rows(3)).encode()


def upload(tenant, **options):
    return tenant.openai.files.create(file=("données <b>.jsonl", CONTENT), purpose="fine-tune", **options)


def test_files(tenant):
    files = tenant.openai.files
    first, second = upload(tenant), upload(tenant, expires_after={"anchor": "created_at", "seconds": 3600})
    assert (first.filename, first.bytes, first.expires_at) == ("données <b>.jsonl", len(CONTENT), None)
    assert second.expires_at - second.created_at in (3599, 3600)
    assert files.wait_for_processing(first.id).status == "processed"
    assert files.content(first.id).content == CONTENT
    assert [file.id for file in files.list(limit=1, order="asc")] == [first.id, second.id]
    assert list(files.list(purpose="batch")) == []
    assert [files.delete(file.id).deleted for file in files.list(limit=1)] == [True, True]
    with pytest.raises(openai.NotFoundError):
        files.retrieve(first.id)


def test_a_job_from_upload_to_answer_and_deletion(server, tenant):
    client, file = tenant.openai, upload(tenant)
    body = tasks.job_body(
        file.id,
        n_epochs=2,
        batch_size=2,
        learning_rate_multiplier="auto",
        reasoning_effort="medium",
        max_completion_tokens=4,
    )
    job = client.fine_tuning.jobs.create(**body, validation_file=file.id, suffix="mine", seed=3, metadata={"a": "b"})
    assert (job.status, job.seed, job.method.reinforcement.hyperparameters.n_epochs) == ("validating_files", 3, 2)
    with pytest.raises(openai.ConflictError, match=job.id):
        client.files.delete(file.id)

    job = eventually(lambda: (latest := client.fine_tuning.jobs.retrieve(job.id)).finished_at and latest, 120)
    reply = client.chat.completions.create(
        model=job.fine_tuned_model, messages=tasks.rows(1)[0]["messages"], max_tokens=2
    )
    assert reply.usage.completion_tokens > 0
    assert job.fine_tuned_model.startswith("ft:test/tiny:") and ":mine:" in job.fine_tuned_model
    assert job.trained_tokens > 0

    events = list(client.fine_tuning.jobs.list_events(job.id, limit=2))
    assert [event.data["step"] for event in events if event.type == "metrics"] == [3, 2, 1, 0]
    assert any("reasoning_effort" in event.message for event in events if event.level == "warn")
    (checkpoint,) = client.fine_tuning.jobs.checkpoints.list(job.id)
    assert checkpoint.fine_tuned_model_checkpoint == f"{job.fine_tuned_model}:ckpt-step-3"
    with pytest.raises(openai.BadRequestError, match="already succeeded"):
        client.fine_tuning.jobs.cancel(job.id)

    assert client.models.retrieve(job.fine_tuned_model).owned_by == tenant.id
    assert {tasks.MODEL, tasks.REAL_MODEL, job.fine_tuned_model} <= {model.id for model in client.models.list()}
    assert client.models.delete(job.fine_tuned_model).deleted
    with pytest.raises(openai.NotFoundError):
        tenant.openai.completions.create(model=job.fine_tuned_model, prompt="a")
    assert client.completions.create(model=checkpoint.fine_tuned_model_checkpoint, prompt="a").choices
    client.models.delete(checkpoint.fine_tuned_model_checkpoint)
    eventually(lambda: not server.blobs(tenant.id, "**/*.safetensors"))
    with pytest.raises(openai.PermissionDeniedError):
        client.models.delete(tasks.MODEL)


def test_listing_and_cancelling_jobs(tenant):
    jobs, body = tenant.openai.fine_tuning.jobs, tasks.job_body(upload(tenant).id)
    odd = {'a"].b': "x' OR 1=1"}
    ids = [jobs.create(**body, metadata=metadata).id for metadata in (odd, None, {"k": "v", **odd})]
    assert [jobs.cancel(job_id).status for job_id in [*ids, ids[0]]] == ["cancelled"] * 4
    assert [job.id for job in jobs.list(limit=1)] == ids[::-1]
    assert [job.id for job in jobs.list(metadata=odd)] == [ids[2], ids[0]]
    assert [job.id for job in jobs.list(metadata={"k": "v", **odd})] == [ids[2]]
    assert [job.id for job in jobs.list(extra_query={"metadata": "null"})] == [ids[1]]


def test_trying_a_grader(tenant):
    graders = tenant.openai.fine_tuning.alpha.graders
    grader = tasks.python("print('loaded')\ndef grade(s, i):\n    return s['output_json']['n'] / i['by']")
    assert graders.validate(grader=grader).grader.source == grader["source"]
    run = graders.run(grader=grader, model_sample='{"n": 1}', item={"by": 4})
    assert (run.reward, run.metadata.output) == (0.25, "loaded\n")
    run = graders.run(grader=grader, model_sample='{"n": 1}', item={"by": 0})
    assert run.reward == 0
    assert "ZeroDivisionError" in run.metadata.errors.python_grader_runtime_error_details
    with pytest.raises(openai.BadRequestError, match="No module named 'nope'"):
        graders.validate(grader=tasks.python("import nope"))
