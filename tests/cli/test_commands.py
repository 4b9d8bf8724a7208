import json
import os
import socket
import subprocess
import sys

import pytest

from tests.support import tasks
from tests.support.server import ADMIN_KEY


@pytest.fixture
def tunery(server, tenant, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tasks.rows(2)))
    (tmp_path / "grader.py").write_text(tasks.LETTERS)

    def run(*arguments, code=0, **variables):
        environment = {**os.environ, "TUNERY_BASE_URL": server.url, "TUNERY_API_KEY": tenant.key, **variables}
        command = [sys.executable, "-m", "tunery", *arguments]
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        assert 'Traceback (most recent call last):\n  File "/' not in done.stderr
        return done

    return run


CREATE = ("jobs", "create", "--model", tasks.MODEL, "--data", "rows.jsonl", "--grader", "grader.py")


def test_from_files_to_an_answer_and_a_bill(tunery, tmp_path):
    done = tunery(
        *CREATE, "--set", "max_steps=2", "--set", "max_completion_tokens=4", "--set", "kl_coef=1e-2", "--json"
    )
    job = json.loads(done.stdout)
    model = job["fine_tuned_model"]
    assert "Step 2/2: reward" in done.stderr
    assert job["id"] in tunery("jobs", "list").stdout
    assert model in tunery("jobs", "get", job["id"]).stdout
    assert "Step 1/2" in tunery("jobs", "events", job["id"]).stdout
    assert f"{model}:ckpt-step-2" in tunery("jobs", "checkpoints", job["id"]).stdout
    assert all(model in tunery(group, "list").stdout for group in ("models", "adapters"))
    assert json.loads(tunery("chat", model, "hi", "--max-tokens", "3", "--json").stdout)["model"] == model
    assert tunery("chat", model, "hi", "--max-tokens", "9").stdout.strip()
    tunery("adapters", "download", model, "saved")
    assert json.loads((tmp_path / "saved/adapter_config.json").read_text())["base_model_name_or_path"] == tasks.MODEL
    imported = json.loads(tunery("adapters", "upload", tasks.MODEL, "saved", "--json").stdout)
    tunery("aliases", "set", "live", model)
    assert (
        "25% to ft:"
        in tunery("aliases", "set", "live", model, "--canary", imported["model"], "--canary-weight", ".25").stdout
    )
    assert "Canary" not in tunery("aliases", "rollback", "live").stdout
    assert tunery("aliases", "history", "live").stdout.count(model) == 3
    assert "Deleted" in tunery("adapters", "delete", imported["id"]).stdout
    total = json.loads(tunery("usage", "--json").stdout)["total_micros"]
    assert f"${total / 1e6:.6f}" in tunery("usage").stdout
    assert "Total" in tunery("usage", "--end", "2001-01-01").stdout


def test_exit_codes(tunery, tmp_path):
    assert "group_size" in tunery(*CREATE, "--set", "group_size=many", code=1).stderr
    assert "missing.jsonl" in tunery("files", "upload", "missing.jsonl", code=1).stderr
    assert "NAME=VALUE" in tunery(*CREATE, "--set", "max_steps", code=2).stderr
    assert "not valid" in tunery("jobs", "list", code=3, TUNERY_API_KEY="wrong").stderr
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert "tunery serve" in tunery("jobs", "list", code=4, TUNERY_BASE_URL=url).stderr
    (tmp_path / "rows.jsonl").write_text("{")
    assert "line 1" in tunery(*CREATE, code=5).stderr


def test_serve_explains_a_bad_setting_and_a_busy_port(tunery, server):
    assert "TUNERY_MAX_RETRIES" in tunery("serve", code=1, TUNERY_MAX_RETRIES="few").stderr
    assert "--port" in tunery("serve", "--port", str(server.port), code=1).stderr


def test_a_name_is_printed_as_text(tunery):
    name = "[bold]acme[/red]"
    made = tunery("tenants", "create", name, TUNERY_ADMIN_KEY=ADMIN_KEY)
    assert name in tunery("tenants", "list", TUNERY_ADMIN_KEY=ADMIN_KEY).stdout
    key = made.stdout.strip().removeprefix("export TUNERY_API_KEY=")
    assert "No files yet" in tunery("files", "list", TUNERY_API_KEY=key).stdout


def test_keys_and_an_operator_acting_for_a_tenant(tunery, tenant):
    def operator(*arguments):
        return tunery(*arguments, TUNERY_ADMIN_KEY=ADMIN_KEY).stdout

    made = operator("--tenant", tenant.id, "keys", "create", "shop", "--inference", "--model", tasks.MODEL, "--json")
    assert tasks.REAL_MODEL not in tunery("models", "list", TUNERY_API_KEY=json.loads(made)["api_key"]).stdout
    assert "revoked" in tunery("keys", "revoke", json.loads(made)["id"]).stdout
    assert "POST /v1/keys" in operator("tenants", "actions", tenant.id)
    assert "suspended" in operator("tenants", "update", tenant.id, "--suspend")
    assert "suspended" in tunery("keys", "list", code=3).stderr
    assert "active" in operator("tenants", "update", tenant.id, "--resume")


def test_trying_a_grader(tunery):
    assert "0.25" in tunery("graders", "run", "grader.py", "--answer", "ab1").stdout
