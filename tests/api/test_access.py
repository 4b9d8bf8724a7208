"""Keys, tenant scope and limits, over every route that the spec lists."""

import re
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing

import httpx
import pytest

from tests.support import desk, tasks
from tests.support.furnished import SHORT, STEP, furnish
from tests.support.server import ADMIN_KEY
from tunery.api.authentication import OPEN_PATHS


@pytest.fixture(scope="module")
def routes(server):
    paths = httpx.get(f"{server.url}/openapi.json", timeout=60).json()["paths"]
    return [
        (method.upper(), path)
        for path, methods in paths.items()
        for method in methods
        if path not in ("/healthz", "/v1/stripe/webhook")
    ]


def raw_status(server, head):
    """Send only the request line and headers, never the body, and return the status of the reply."""
    with socket.create_connection(("127.0.0.1", server.port), timeout=5) as connection:
        connection.sendall(f"{head}\r\nHost: test\r\n\r\n".encode())
        return int(connection.recv(100).split()[1])


def test_every_route_needs_a_key_before_any_body_is_read(server, routes):
    for method, path in routes:
        for key in ("", "\r\nAuthorization: Bearer wrong"):
            assert (
                raw_status(server, f"{method} {re.sub('{.*}', 'x', path)} HTTP/1.1\r\nContent-Length: 99{key}") == 401
            )


def test_what_is_open_is_the_health_check_the_spec_stripes_webhook_and_the_consoles_files():
    files = {path for path in OPEN_PATHS if path.startswith("/console/") and path.endswith((".js", ".css", ".svg"))}
    pages = {"/", "/console", "/console/", "/console/index.html"}
    assert OPEN_PATHS - files == {"/healthz", "/openapi.json", "/v1/stripe/webhook", *pages}


def test_tenants_and_the_operator_keep_to_their_own_routes(server, tenant, routes):
    for method, path in [route for route in routes if route[1] != "/v1/sign_in"]:
        wrong_client = tenant.http if path.startswith(("/v1/admin", "/metrics")) else server.admin
        assert wrong_client.request(method, path).status_code == 403


def test_an_inference_key_opens_only_inference(server, tenant, routes):
    customer = server.client(tenant.sdk.keys.create("customer", scope="inference").api_key)
    opened = {(method, path) for method, path in routes if customer.request(method, path).status_code != 403}
    assert opened == {
        ("POST", "/v1/chat/completions"),
        ("POST", "/v1/completions"),
        ("GET", "/v1/models"),
        ("GET", "/v1/models/{model}"),
    }


@pytest.mark.services
def test_on_every_route_another_tenants_object_is_a_404(request, trained, tenant, routes, outside):
    owner, job = trained
    ids, event = furnish(owner, job, outside.url), owner.sdk.jobs.events(job)[0]
    adapter, deployment = owner.sdk.adapters.list()[0], owner.sdk.deployments.get(ids["deployment_id"])
    request.addfinalizer(lambda: owner.sdk.deployments.delete(deployment))
    request.addfinalizer(lambda: owner.sdk.trainers.delete(ids["trainer_id"]))
    evaluation = {"models": [ids["name"], tasks.MODEL], "grader": SHORT}
    own_file = tenant.sdk.files.upload(tasks.rows(1)).id
    own_job = tasks.start(tenant).id
    bodies = {
        "rescore": {"grader": SHORT},
        "{job_id}": {"budget_micros": 1},
        "{file_id}": {"columns": None},
        "{key_id}": {"monthly_cap_micros": 1},
        "{deployment_id}": {},
        "feedback": {"score": 1},
        "steps": STEP,
        "checkpoints": {"steps": [1]},
    }
    by_path = [
        (method, path.format(**ids), bodies.get(path.rpartition("/")[2]))
        for method, path in routes
        if "{" in path and method != "PUT" and "admin" not in path and "{month}" not in path
    ]
    by_body_or_query = [
        ("POST", "/v1/fine_tuning/estimates", tasks.job_body(job.training_file)),
        ("POST", "/v1/fine_tuning/estimates", {**tasks.job_body(own_file), "model": job.fine_tuned_model}),
        ("POST", "/v1/fine_tuning/jobs", tasks.job_body(job.training_file)),
        ("POST", "/v1/fine_tuning/jobs", {**tasks.job_body(own_file), "validation_file": job.validation_file}),
        ("POST", "/v1/fine_tuning/jobs", {**tasks.job_body(own_file), "model": job.fine_tuned_model}),
        ("POST", "/v1/chat/completions", {"model": job.fine_tuned_model, **tasks.rows(1)[0], "at": None}),
        ("POST", "/v1/completions", {"model": job.fine_tuned_model, "prompt": "a"}),
        ("POST", "/v1/completions", {"model": adapter.id, "prompt": "a"}),
        ("POST", "/v1/completions", {"model": "their-alias", "prompt": "a"}),
        ("POST", "/v1/completions", {"model": deployment.model, "prompt": "a"}),
        ("POST", "/v1/completions", {"model": "trainer:theirs", "prompt": "a"}),
        ("POST", "/v1/trainers", {"name": "mine", "model": job.fine_tuned_model}),
        ("POST", "/v1/environments/try", {"environment": desk.python(), "file": job.training_file}),
        ("PUT", "/v1/aliases/their-alias/schedule", {"budget_micros": 1, "grader": SHORT}),
        ("POST", "/v1/deployments", {"model": job.fine_tuned_model}),
        ("PUT", "/v1/aliases/mine", {"model": job.fine_tuned_model}),
        ("PUT", "/v1/aliases/mine", {"model": tasks.MODEL, "canary": {"model": job.fine_tuned_model, "weight": 0.5}}),
        ("POST", "/v1/graders/audit", {"grader": SHORT, "file": job.training_file}),
        ("POST", "/v1/graders/audit", {"grader": SHORT, "file": own_file, "model": job.fine_tuned_model}),
        ("POST", "/v1/graders/audit", {"grader": {"type": "saved", "name": ids["name"]}, "file": own_file}),
        ("POST", "/v1/graders/audit", {"grader": SHORT, "file": own_file, "job": job.id}),
        *(("PUT", f"/v1/fine_tuning/jobs/{j}/marks/{ids['rollout_id']}", {"label": "bad"}) for j in (job.id, own_job)),
        ("POST", "/v1/evaluations", {**evaluation, "file": own_file}),
        ("POST", "/v1/evaluations", {**evaluation, "file": job.training_file, "models": [tasks.MODEL]}),
        ("POST", "/v1/promotions", {"alias": ids["name"], "model": tasks.MODEL, "evaluation": ids["evaluation_id"]}),
        ("GET", f"/v1/fine_tuning/jobs/{own_job}/rollouts?after={owner.sdk.jobs.rollouts(job, limit=1)[0].id}", None),
        ("GET", f"/v1/files?after={job.training_file}", None),
        ("GET", f"/v1/fine_tuning/jobs?after={job.id}", None),
        ("GET", f"/v1/fine_tuning/jobs/{own_job}/events?after={event.id}", None),
        ("GET", f"/v1/adapters?after={adapter.id}", None),
    ]
    assert len(by_path) >= 16
    owner.sdk.chat(job.fine_tuned_model, "so that the name is in the gateway's cache", max_tokens=1)
    for method, path, body in by_path + by_body_or_query:
        assert tenant.http.request(method, path, json=body).status_code == 404, (method, path)
        assert method != "GET" or "after=" in path or owner.http.get(path).status_code in (200, 409)
    for method, path in routes:
        if method == "GET" and "{" not in path and "admin" not in path:
            assert not any(theirs in tenant.http.get(path).text for theirs in ids.values())
    assert tenant.sdk.usage.get(job_id=job.id).data == tenant.sdk.usage.get(key_id=owner.key_id).data == []


def test_keys_are_stored_only_as_hashes(server, tenant):
    with closing(sqlite3.connect(server.folder / "tunery.db")) as db:
        dump = "".join(db.iterdump())
    assert tenant.key_id in dump
    assert tenant.key not in dump and ADMIN_KEY not in dump


@pytest.mark.services
def test_a_generated_admin_key_is_shown_once_and_keeps_working(tmp_path):
    printed = []
    for _ in range(2):
        command = [sys.executable, "-m", "tunery", "serve", "--port", "0", "--data-dir", tmp_path]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            while "listening" not in (line := process.stdout.readline()):
                printed += re.findall("TUNERY_ADMIN_KEY=(.*)", line)
                assert line
            reply = httpx.get(f"{line.split()[-1]}/v1/admin/tenants", headers={"Authorization": f"Bearer {printed[0]}"})
            process.terminate()
        assert (reply.status_code, len(printed)) == (200, 1)


def test_a_body_past_the_limit_is_refused(server, tenant):
    for path, size in [("/v1/files", 600 * 2**20), ("/v1/chat/completions", 5 * 2**20)]:
        head = f"POST {path} HTTP/1.1\r\nAuthorization: Bearer {tenant.key}\r\nContent-Length: {size}"
        assert raw_status(server, head) == 413
    undeclared = tenant.http.post("/v1/completions", content=iter([b" " * 2**20] * 5))
    assert undeclared.status_code == 413


@pytest.mark.parametrize(
    "body", [b"{", b"[" * 100_000, b'{"model": "\\ud800"}', b'{"n": NaN}', b"\xff", b"[]", b""], ids=range(7)
)
def test_a_malformed_body_is_a_400_in_openais_shape(tenant, body):
    reply = tenant.http.post("/v1/completions", content=body, headers={"Content-Type": "application/json"})
    assert reply.status_code == 400
    assert set(reply.json()["error"]) == {"message", "type", "param", "code"}
    assert "JSON" in reply.json()["error"]["message"]
    assert reply.headers["x-request-id"]


def test_none_of_the_engines_own_routes_is_reachable(tenant):
    for path in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/load", "/adapters/x"):
        assert tenant.http.post(path, json={}).status_code == 404
