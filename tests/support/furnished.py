"""Gives a tenant one of each kind of object, through the SDK."""

import io
import zipfile

from tests.support import tasks

SHORT = {"type": "length", "max_words": 1}
STEP = {"groups": [[{"reward": 1, "turns": [{"prompt_token_ids": [1], "token_ids": [2], "logprobs": [0]}]}]]}


def upload_bundle(http, data=b""):
    """Upload a grader's folder that holds `data`, and return the reply."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("grader.py", "def grade(sample, item):\n    return 1\n")
        archive.writestr("data", data)
    return http.post("/v1/graders/bundles", files={"file": packed.getvalue()})


def furnish(tenant, job, outside_url):
    """`job` is its finished job, with a validation file. The ids are by the names of the routes' parameters."""
    sdk, name = tenant.sdk, "their-alias"
    sdk.aliases.set(name, job.fine_tuned_model)
    sdk.graders.save(name, SHORT)
    sdk.endpoints.set(name, outside_url, api_key="outside")
    contest = {"models": [name, tasks.MODEL], "grader": SHORT, "max_completion_tokens": 1}
    evaluation = sdk.evaluations.create(data=job.validation_file, **contest)
    sdk.traffic.configure(enabled=True)
    completion = sdk.chat(tasks.MODEL, "hi", max_tokens=1)
    sdk.schedules.set(name, budget_micros=0, grader=SHORT, max_completion_tokens=8)
    sdk.traffic.configure(enabled=False)
    trainer = sdk.trainers.create("theirs", model=tasks.MODEL)
    return {
        "file_id": job.training_file,
        "job_id": job.id,
        "rollout_id": sdk.jobs.mark(job, sdk.jobs.rollouts(job, limit=1)[0].id, "good").id,
        "adapter_id": sdk.adapters.list()[0].id,
        "deployment_id": sdk.deployments.create(job.fine_tuned_model, min_replicas=0).id,
        "key_id": sdk.keys.create("customer", scope="inference").id,
        "webhook_id": sdk.webhooks.create(outside_url, events=["subscription.changed"]).id,
        "model": job.fine_tuned_model,
        "name": name,
        "bundle_id": upload_bundle(tenant.http).json()["id"],
        "evaluation_id": evaluation.id,
        "promotion_id": sdk.promotions.create(name, tasks.MODEL, evaluation=evaluation.id).id,
        "completion_id": completion.id,
        "trainer_id": trainer.id,
        "step_id": tenant.http.post(f"/v1/trainers/{trainer.id}/steps", json=STEP).json()["id"],
    }
