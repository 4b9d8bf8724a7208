"""Seeing and freeing storage from the terminal."""

import re

import pytest
import typer

from tests.support import tasks
from tests.support.furnished import upload_bundle
from tests.support.server import ADMIN_KEY, eventually
from tunery.cli.main import app
from tunery.storage import quotas


def test_every_command_that_a_quotas_refusal_advises_exists():
    for advice in quotas._DELETE_COMMANDS.values():
        command = typer.main.get_command(app)
        for word in advice.split()[1:]:
            assert word in command.commands, advice
            command = command.commands[word]


@pytest.mark.services
def test_a_tenant_that_follows_a_refusals_advice_can_store_again(tunery, tenant):
    file = tenant.sdk.files.upload(tasks.rows(2000))
    job = tenant.http.post("/v1/fine_tuning/jobs", json=tasks.job_body(file.id)).raise_for_status().json()["id"]
    tenant.sdk.jobs.cancel(job)
    eventually(lambda: tenant.sdk.jobs.get(job).finished)
    bundle = upload_bundle(tenant.http).json()["id"]
    tunery("tenants", "update", tenant.id, "--storage-quota", "50kB", TUNERY_ADMIN_KEY=ADMIN_KEY)

    assert "tunery files delete" in tunery("files", "upload", "rows.jsonl", code=1).stderr
    assert re.search(r"Quota +50 kB", tunery("tenants", "storage", tenant.id, TUNERY_ADMIN_KEY=ADMIN_KEY).stdout)
    assert file.id in tunery("storage", "largest", "files").stdout
    tunery("files", "delete", file.id)
    tunery("jobs", "delete", job, "--models")
    tunery("storage", "delete-bundle", bundle)
    assert re.search(r"Total +0 bytes +0", tunery("storage", "show").stdout)
    tunery("files", "upload", "rows.jsonl")
