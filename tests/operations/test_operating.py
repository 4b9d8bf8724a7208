"""Logs, metrics, the audit log, the doctor, and backups."""

import json
import logging
import os
import re
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import select
from sqlmodel import SQLModel

from tests.support import tasks
from tests.support.asking import logprobs, near
from tests.support.server import Server, eventually
from tunery.api import logs
from tunery.core.errors import StartupError
from tunery.core.settings import Settings
from tunery.operations import backup, doctor
from tunery.operations.startup import open_platform


def test_a_json_log_has_each_requests_id_and_no_key_or_prompt(stage, caplog, monkeypatch):
    client, lines = stage.tenant(), []
    monkeypatch.setattr("tunery.grading.saved.service.save_grader", lambda *given: int(given[3].phrases[0]))
    monkeypatch.setattr(caplog.handler, "emit", lambda record: lines.append(logs.JsonFormatter().format(record)))
    with caplog.at_level(logging.INFO, "tunery.requests"):
        reply = client.put(
            "/v1/graders/private-name", json={"grader": {"type": "forbidden", "phrases": ["a private prompt"]}}
        )
    failure, request = map(json.loads, lines)
    assert failure["request_id"] == request["request_id"] == reply.headers["x-request-id"]
    assert (failure["error"], request["message"], request["status"]) == ("ValueError", "PUT /v1/graders/{name}", 500)
    assert "private" not in "".join(lines) and client.headers["Authorization"][7:] not in "".join(lines)


def test_metrics_count_requests_tokens_and_jobs_and_name_no_tenant(server, tenant):
    def read():
        text = server.client("scraper").get("/metrics").text
        assert tenant.id not in text and "no-such-route" not in text
        return {
            (s.name, *s.labels.values()): s.value
            for family in text_string_to_metric_families(text)
            for s in family.samples
        }

    before, tokens = read(), ("tunery_tokens_total", "output_tokens")
    tenant.sdk.chat(tasks.MODEL, "hi", max_tokens=1)
    tenant.http.get("/v1/no-such-route")
    job = tasks.start(tenant, f"import time; time.sleep(20)\n{tasks.LETTERS}")  # its admission waits for the grader
    after = read()
    tenant.sdk.jobs.cancel(job)
    assert after[tokens] == before.get(tokens, 0) + 1
    assert after["tunery_request_seconds_count", "POST /v1/chat/completions", "200"] >= 1
    assert after["tunery_jobs", "validating_files"] == 1
    assert server.client("scraper").get("/v1/admin/tenants").status_code == 401


def test_the_audit_log_has_each_change_by_the_operator_and_outlives_the_tenant(server, tenant):
    server.admin.patch(f"/v1/admin/tenants/{tenant.id}", json={"requests_per_minute": 0})
    server.admin.post("/v1/keys", json={"name": "private"}, headers={"Tunery-Tenant": tenant.id})
    server.operator.tenants.delete(gone := server.tenant().id)
    eventually(lambda: all(each.status for each in server.operator.tenants.audit_log(4)))  # written after the reply
    deleted, _, acted, refused = server.operator.tenants.audit_log(4)
    assert (deleted.method, deleted.status, deleted.address) == ("DELETE", 200, "127.0.0.1")
    assert (acted.acting_for, acted.body, refused.status, refused.body) == (
        tenant.id,
        None,
        400,
        '{"requests_per_minute":0}',
    )
    assert gone not in [each.id for each in server.operator.tenants.list()]


def test_the_doctor_passes_a_sound_installation_and_names_what_is_wrong(platform):
    assert all(check.passed for check in doctor.run_quick_checks(platform.settings))
    changes = {"engine": "vllm", "vllm_command": "absent", "blob_url": "file:///dev/null/blobs"}
    broken = platform.settings.model_copy(update=changes)
    assert [check.name for check in doctor.run_quick_checks(broken) if not check.passed] == ["Blob store", "Engine"]


def rows_of(platform):
    with platform.db.read() as session:
        return {
            name: sorted(map(repr, session.execute(select(table)))) for name, table in SQLModel.metadata.tables.items()
        }


def test_a_backup_restores_every_row_and_blob_and_only_into_an_empty_installation(stage, tmp_path):
    job = stage.admit(stage.submit(stage.tenant()))
    stage.report(job, 1, [("é\n", 0.1)])
    stage.observe_seconds(job, 5)
    stage.finish(job)
    source, target = stage.platform, Settings(data_dir=tmp_path / "new")
    backup.back_up(source.settings, folder := tmp_path / "backup")
    backup.restore(target, folder)
    with open_platform(target, "") as restored:
        assert rows_of(restored) == rows_of(source)
        assert restored.blobs.keys("tenants/") == source.blobs.keys("tenants/") != []
    with pytest.raises(StartupError, match="in use"):
        backup.restore(target, folder)
    (folder / "tables/ledger.jsonl").write_text("")
    with pytest.raises(StartupError, match=r"ledger\.jsonl is missing or has changed"):
        backup.restore(Settings(data_dir=tmp_path / "other"), folder)


@pytest.mark.services
def test_a_running_server_is_backed_up_and_goes_on_in_postgres_and_s3(server, trained, postgres, s3, tmp_path):
    def tunery(*arguments, **variables):
        return subprocess.check_output(
            [sys.executable, "-m", "tunery", *arguments], env=os.environ | variables, text=True
        )

    tenant, job = trained
    expected, bill = logprobs(tenant, job.fine_tuned_model), tenant.sdk.usage.get()
    tunery("backup", tmp_path / "backup", "--data-dir", server.folder)
    settings = {"database_url": postgres.new_database(), "blob_url": s3.new_url()}
    variables = {f"TUNERY_{name.upper()}": value for name, value in settings.items()}
    assert re.match(
        r"Restored \d+ tenant", tunery("restore", tmp_path / "backup", "--data-dir", tmp_path / "new", **variables)
    )
    with Server(tmp_path / "new", **settings) as moved:
        same = moved.clients(tenant.id, tenant.key, tenant.key_id)
        assert same.sdk.usage.get() == bill
        assert logprobs(same, job.fine_tuned_model) == near(expected)
        assert "FAILED" not in tunery("doctor", "--data-dir", tmp_path / "new", **variables)
