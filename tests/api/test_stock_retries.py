"""OpenAI's own client retries a creation with no idempotency key, through a proxy that stages each fault."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import patch

import openai
import pytest

from tests.support import tasks
from tests.trainer_jobs.trainers.test_trainers import CHOICE
from tunery.api import guard
from tunery.core.errors import ApiError
from tunery.files import service as files
from tunery.serving.gateway.rate_limits import RateLimiter
from tunery.trainer_jobs.jobs import creation
from tunery.trainer_jobs.jobs import service as jobs

pytestmark = pytest.mark.long_on("postgres")

UNSENT = "the request does not reach the server"
REFUSED = "the server refuses the request before it reads the body"
LOST = "the server's reply is lost"


class Proxy(BaseHTTPRequestHandler):
    """Passes requests to the staged server. `server.fault` befalls the next one."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault
        self.server.fault = None
        status, content = 502, b"{}"
        if fault == REFUSED:
            with patch.object(guard, "authorize", side_effect=ApiError(503, "The database is down.")):
                status, content = self.forward(body)
        elif fault == LOST:
            self.server.lost_reply = json.loads(self.forward(body)[1])
        elif not fault:
            status, content = self.forward(body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(content)

    def do_GET(self):
        self.do_POST()

    def forward(self, body):
        reply = self.server.staged.request(self.command, self.path, content=body, headers=dict(self.headers))
        return reply.status_code, reply.content

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(stage):
    with HTTPServer(("127.0.0.1", 0), Proxy) as server:
        server.staged = stage.tenant()
        server.fault = None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def client(proxy):
    key = proxy.staged.headers["Authorization"].removeprefix("Bearer ")
    with openai.OpenAI(base_url=f"http://127.0.0.1:{proxy.server_port}/v1", api_key=key) as client:
        yield client


def upload(client):
    return client.files.create(file=("rows.jsonl", b"{}"), purpose="fine-tune").id


def art_model(client):
    body = {"project": "p", "name": "n", "base_model": tasks.MODEL, "return_existing": False}
    return client.post("/preview/models", body=body, cast_to=object)["id"]


@pytest.fixture(params=["file", "job", "step"])
def kind(request, client):
    """A function that creates an object and returns its id, and one that asks about that object."""
    if request.param == "file":
        return lambda: upload(client), client.files.retrieve
    if request.param == "job":
        body = tasks.job_body(upload(client))
        return lambda: client.fine_tuning.jobs.create(**body).id, client.fine_tuning.jobs.retrieve
    choice = {"message": {}, "finish_reason": "stop", "index": 0, **CHOICE}
    body = {
        "model_id": art_model(client),
        "trajectory_groups": [{"trajectories": [{"messages_and_choices": [choice]}]}],
    }
    return (
        lambda: client.post("/preview/training-jobs", body=body, cast_to=object)["id"],
        lambda step: client.get(f"/preview/training-jobs/{step}/events", cast_to=object),
    )


def test_a_retry_gets_its_own_first_trys_object_and_no_earlier_one(proxy, kind):
    create, look_at = kind
    ids = [create()]
    proxy.fault = LOST
    ids.append(create())
    assert ids[1] == proxy.lost_reply["id"]
    proxy.fault = REFUSED
    ids.append(create())
    look_at(ids[-1])
    proxy.fault = UNSENT
    ids.append(create())
    assert len(set(ids)) == 4


def test_a_retry_never_gets_a_job_that_was_cancelled_or_failed(stage, proxy, client):
    body = tasks.job_body(upload(client))
    cancelled = client.fine_tuning.jobs.create(**body)
    jobs.request_cancel(stage.platform, cancelled.organization_id, cancelled.id)
    proxy.fault = UNSENT
    failed = client.fine_tuning.jobs.create(**body)
    stage.reconcile()
    stage.workload(failed.id).post("result", json={"error": {"code": "invalid_input", "message": "m"}})
    stage.reconcile()
    proxy.fault = UNSENT
    latest = client.fine_tuning.jobs.create(**body)
    assert [stage.job(job.id).status for job in (cancelled, failed, latest)] == [
        "cancelled",
        "failed",
        "validating_files",
    ]


def test_a_retry_gets_neither_a_deleted_file_nor_another_keys(proxy, client):
    deleted = upload(client)
    proxy.staged.delete(f"/v1/files/{deleted}").raise_for_status()
    proxy.fault = UNSENT
    kept = upload(client)
    other_key = proxy.staged.post("/v1/keys", json={"name": "other"}).json()["api_key"]
    proxy.fault = UNSENT
    assert len({deleted, kept, upload(client.with_options(api_key=other_key))}) == 3


def test_arts_model_is_not_refused_as_a_duplicate_of_its_own_first_try(proxy, client):
    proxy.fault = LOST
    assert [art_model(client)] == [trainer["id"] for trainer in proxy.staged.get("/v1/trainers").json()["data"]]


def test_a_slow_first_try_that_its_retry_overtakes_creates_nothing(stage, monkeypatch):
    tenant = stage.tenant()
    ids = []

    def send(count):
        form = {"data": {"purpose": "fine-tune"}, "files": {"file": b"{}"}}
        ids.append(tenant.post("/v1/files", headers={"x-stainless-retry-count": count}, **form).json()["id"])

    def let_the_retry_finish_first(*arguments):
        monkeypatch.undo()
        send("1")
        return files.create_file(*arguments)

    monkeypatch.setattr(files, "create_file", let_the_retry_finish_first)
    send("0")
    assert ids == [file["id"] for file in tenant.get("/v1/files").json()["data"]] * 2


@pytest.mark.parametrize("body_is_read", [True, False])
def test_the_refusal_of_another_job_of_the_same_length_does_not_duplicate_a_retried_one(
    stage, client, proxy, body_is_read
):
    body = tasks.job_body(upload(client))

    def send(seed, count):
        headers = {"x-stainless-retry-count": count}
        return proxy.staged.post("/v1/fine_tuning/jobs", headers=headers, json=body | {"seed": seed})

    lost = send(1, "0").json()["id"]
    refuser = (creation, "create_job") if body_is_read else (RateLimiter, "admit")
    with patch.object(*refuser, side_effect=ApiError(429, "Try again shortly.")):
        assert send(2, "0").status_code == 429
    assert send(1, "1").json()["id"] == lost
