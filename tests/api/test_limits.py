"""Input past a limit is refused, at a capped cost in memory and time."""

import http.client
import io
import json
import re
import select
import socket
import zipfile
from contextlib import closing
from pathlib import Path

import httpx
import psutil
import pyarrow
import pyarrow.parquet
import pytest

from tests.support import tasks
from tests.support.furnished import SHORT
from tests.support.server import ADMIN_KEY, Server

pytestmark = pytest.mark.services

MB = 2**20
MEMORY = 640 * MB
# Of the server's own processor time, so that a busy machine fails nothing.
SECONDS = 4


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_entry):
    with Server(tmp_path_factory.mktemp("limits"), tiny_entry) as server:
        yield server


@pytest.fixture
def send_within_caps(server):
    """Return a function that sends a request, and fails if the server spends too much time or memory on it."""
    process = psutil.Process(server.process.pid)

    def send(client, method, path, **content):
        before = sum(process.cpu_times()[:2])
        reply = client.request(method, path, **content)
        took = sum(process.cpu_times()[:2]) - before
        peak = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024
        assert took < SECONDS and peak < MEMORY, f"{method} {path} took {took:.1f} s, and {peak // MB} MB"
        return reply

    return send


@pytest.mark.long
def test_a_full_body_of_mistakes_in_any_list_or_object_of_any_route(server, tenant, send_within_caps):
    spec = httpx.get(f"{server.url}/openapi.json").json()
    bodies = {
        "list": "[" + "[]," * 1_300_000 + "[]]",
        "object": "{" + "".join(f'"{at:x}":0,' for at in range(400_000)) + '"":0}',
    }
    for path, methods in spec["paths"].items():
        client = server.client(ADMIN_KEY if path.startswith("/v1/admin") else tenant.key)
        client.headers["Content-Type"] = "application/json"
        for method, operation in methods.items():
            if not (named := re.search(r"application/json.*?schemas/([\w-]+)", str(operation.get("requestBody")))):
                continue
            fields = spec["components"]["schemas"][named[1]]["properties"]
            lists = [name for name, field in fields.items() if "'array'" in str(field)]
            for content in [bodies["object"], *(f'{{"{name}":{bodies["list"]}}}' for name in lists)]:
                reply = send_within_caps(client, method, re.sub("{.*?}", "x", path), content=content)
                assert 400 <= reply.status_code < 500 and len(reply.content) < 2000, (method, path, content[:30])


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def chat(**options):
    return "/v1/chat/completions", {"model": tasks.MODEL, "messages": tasks.rows(1)[0]["messages"], **options}


def grader(**definition):
    return "/v1/fine_tuning/alpha/graders/validate", {"grader": definition}


def schema(definition):
    return chat(response_format={"type": "json_schema", "json_schema": {"schema": definition}})


PAST_A_LIMIT = {
    "recursion limit": chat(user=nested(250)),
    "4096": chat(messages=[{"role": "user", "content": ""}] * 4097),
    "n:": chat(n=17),
    "stop": chat(stop=["a"] * 17),
    "128": chat(tools=[{"type": "function", "function": {"name": "f"}}] * 129),
    "context": chat(messages=[{"role": "user", "content": "a" * 3 * MB}]),
    "64 kB": schema({"description": "a" * 70_000}),
    "40 deep": schema({"enum": nested(41)}),
    "5,000": schema({"type": "array", "minItems": 10**9}),
    "262144": grader(type="python", source="#" * 262_145),
    "syntax": grader(type="python", source="x = " + "(" * 100_000),
    "at most 16": grader(type="multi", graders=dict.fromkeys(map(str, range(17)), SHORT)),
    "calculate_output": grader(type="multi", graders={"a": SHORT}, calculate_output="(" * 499 + "a" + ")" * 499),
    "at most 200": (
        "/v1/graders/audit",
        {"grader": SHORT, "file": "f", "examples": [{"row": 1, "answer": "", "label": "bad"}] * 201},
    ),
    "metadata": ("/v1/fine_tuning/jobs", tasks.job_body("f") | {"metadata": dict.fromkeys(map(str, range(17)), "")}),
}


@pytest.mark.parametrize("phrase", PAST_A_LIMIT)
def test_a_request_past_a_limit(tenant, send_within_caps, phrase):
    path, body = PAST_A_LIMIT[phrase]
    reply = send_within_caps(tenant.http, "POST", path, json=body)
    assert reply.status_code == 400 and phrase in reply.json()["error"]["message"]


def parquet_bomb():
    column = pyarrow.DictionaryArray.from_arrays([0] * 3000, ["a" * 30 * MB])
    pyarrow.parquet.write_table(pyarrow.table({"prompt": column}), content := io.BytesIO(), store_schema=False)
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("long.jsonl", lambda: b'{"prompt": "' + b"a" * 60 * MB),
        ("long.json", lambda: b'[{"prompt": "' + b"a" * 60 * MB),
        ("deep.json", lambda: b"[" * 60 * MB),
        ("wrong.jsonl", lambda: b'{"messages": [' + b"0," * 500_000 + b"0]}"),
        ("open.csv", lambda: b'prompt\n"' + b"a\n" * 30 * MB),
        ("wide.csv", lambda: b"prompt" + b",a" * 30 * MB),
        ("bomb.parquet", parquet_bomb),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_file_past_a_limit(tenant, send_within_caps, name, make):
    file = tenant.http.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": (name, make())}).json()
    for supervised in (False, True):
        reply = send_within_caps(
            tenant.http, "GET", f"/v1/files/{file['id']}/preview", params={"supervised": supervised}
        )
        assert reply.status_code == 400 and len(reply.content) < 2000
    tenant.sdk.files.delete(file["id"])


@pytest.mark.parametrize(("files", "size"), [(1, 100 * MB), (100_000, 0)])
def test_a_graders_folder_past_a_limit(tenant, send_within_caps, files, size):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for at in range(files):
            archive.writestr(str(at), bytes(size))
    reply = send_within_caps(tenant.http, "POST", "/v1/graders/bundles", files={"file": content.getvalue()})
    assert reply.status_code == 400 and "2,000 files and 64 MB" in reply.text


@pytest.mark.parametrize("start", [b"GET /healthz HTTP/1.1\r\nName: ", b"GET /", b"GET /healthz HTTP/1.1\r\n"])
def test_a_request_head_that_never_ends(server, start):
    piece = b"a: b\r\n" * 10_000 if start.endswith(b"\n") else b"a" * 60_000
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection, pytest.raises(ConnectionError):
        connection.sendall(start)
        for _ in range(500):
            connection.sendall(piece)


@pytest.mark.long
def test_an_idle_connection_outlasts_a_load_balancers_minute_and_is_then_closed(server):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)) as connection:
        connection.request("GET", "/healthz")
        connection.getresponse().read()
        assert not select.select([connection.sock], [], [], 61)[0]
        assert connection.sock.recv(1) == b""


def test_a_long_head_a_long_body_and_a_flood(server, tenant, send_within_caps):
    assert send_within_caps(tenant.http, "GET", "/healthz", headers={"Name": "a" * 70_000}).status_code == 400
    for content in (bytes(100 * MB), iter([bytes(MB)] * 100)):
        assert send_within_caps(tenant.http, "POST", "/v1/chat/completions", content=content).status_code == 413
    slow, (path, body) = (
        server.client(tenant.sdk.keys.create("slow", requests_per_minute=1).api_key),
        chat(model="none"),
    )
    assert [send_within_caps(slow, "POST", path, json=body).status_code for _ in range(20)] == [404] + [429] * 19
