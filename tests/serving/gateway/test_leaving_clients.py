"""Clients that leave or stop reading. The engine is a script here, so that a test decides when each thing happens."""

import json
import queue
import socket
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import uvicorn

from tests.support.server import eventually
from tests.support.staged import Stage
from tests.support.tasks import MODEL
from tunery.api import stalled_clients
from tunery.api.server import HttpProtocol
from tunery.grading.judges import calls
from tunery.serving.gateway import answer_memory, exchange, preparation, upstream
from tunery.serving.gateway.engine_stream import EngineStream
from tunery.serving.pools import replicas

pytestmark = pytest.mark.services

MB = answer_memory.MB
BODY = {"model": MODEL, "prompt": "a"}
BEGIN = b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"
PROMPT_TOKENS = 7
JUDGE = {"type": "score_model", "name": "judge", "model": MODEL, "input": [{"role": "user", "content": "Rate it."}]}
GRADER_RUN = {"path": "/v1/fine_tuning/alpha/graders/run", "body": {"grader": JUDGE, "model_sample": "a"}}


def tokens(count, text="x", finished=True):
    """Return the events of an answer of `count` tokens, each of which is `text`."""

    def event(so_far, choices):
        usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": so_far, "total_tokens": PROMPT_TOKENS + so_far}
        return f"data: {json.dumps({'choices': choices, 'usage': usage})}\n\n".encode()

    events = b"".join(event(number + 1, [{"index": 0, "text": text}]) for number in range(count))
    return events + event(count, []) + b"data: [DONE]\n\n" if finished else events


class ScriptedEngine(BaseHTTPRequestHandler):
    """Hands each request to the test as a queue, and sends what the test puts there. None closes the connection."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        script = queue.SimpleQueue()
        self.server.requests.put(script)
        with suppress(ConnectionError):
            for data in iter(script.get, None):
                self.wfile.write(data)


class Scene:
    """One tenant of a server that runs in this process."""

    def __init__(self, exits, port, key, engine, gateway):
        self.http = exits.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=key, timeout=30))
        self._exits = exits
        self._port = port
        self._engine = engine
        self._gateway = gateway
        self._begun = threading.Event()

    def note_stream(self, *arguments):
        """Stand in for the gateway's `EngineStream`, which it makes once it has read an engine's headers."""
        self._begun.set()
        return EngineStream(*arguments)

    def abandon(self, **request):
        """Leave a request that the engine has begun on but sent no token for, and return the engine's script."""
        client, engine = self.send(BEGIN, **request)
        assert self._begun.wait(30)
        client.close()
        return engine

    def send(self, *script, **request):
        """Begin a request, and return its socket and the engine's script for it."""
        return self.begin(**request), self.answer(*script)

    def begin(self, path="/v1/completions", body=BODY, **changes):
        """Send a request from a client that reads nothing, and return its socket."""
        client = self._exits.enter_context(socket.socket())
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", self._port))
        body = json.dumps(body | changes)
        head = f"Host: a\r\nAuthorization: {self.http.headers['Authorization']}\r\nContent-Length: {len(body)}"
        client.sendall(f"POST {path} HTTP/1.1\r\nContent-Type: application/json\r\n{head}\r\n\r\n{body}".encode())
        return client

    def answer(self, *script):
        """Wait for the engine's next request, and begin to answer it."""
        rest = self._engine.requests.get(timeout=30)
        for data in script:
            rest.put(data)
        self._exits.callback(rest.put, None)
        return rest

    def ask(self, *scripts):
        """Return the reply to a request that the engine answers with each script in turn."""
        answering = threading.Thread(target=lambda: [self.answer(*script) for script in scripts])
        answering.start()
        reply = self.http.post("/v1/completions", json=BODY)
        answering.join()
        return reply

    def used(self):
        lines = self.http.get("/v1/usage").json()["data"]
        return {line["meter"]: line["quantity"] for line in lines}

    @property
    def places(self):
        return sum(self._gateway._upstream._in_flight.values())

    @property
    def abandoned(self):
        return len(self._gateway._sharing.abandoned)

    @property
    def held_bytes(self):
        return sum(self._gateway._sharing.answer_bytes.values())


@pytest.fixture
def database_url(_sqlite_template, tmp_path):
    (tmp_path / "tunery.db").write_bytes(_sqlite_template.read_bytes())
    return f"sqlite:///{tmp_path}/tunery.db"


@pytest.fixture
def scene(platform, monkeypatch):
    stage = Stage(replace(platform, settings=platform.settings.model_copy(update={"reconcile": False})))
    with ExitStack() as exits:
        engine = exits.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), ScriptedEngine))
        engine.requests = queue.SimpleQueue()
        threading.Thread(target=engine.serve_forever, args=[0.01]).start()
        exits.callback(engine.shutdown)
        url = f"http://127.0.0.1:{engine.server_port}"
        replica = replicas.Replica("replica", engine_url=url, agent_url=url, api_key="key", adapters=frozenset())
        monkeypatch.setattr(replicas, "ready_replicas", lambda *_: [replica])
        listener = socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(
            uvicorn.Config(stage.app, http=HttpProtocol, log_config=None, timeout_graceful_shutdown=1)
        )
        serving = threading.Thread(target=server.run, args=[[listener]])
        serving.start()
        exits.callback(serving.join)
        exits.callback(setattr, server, "should_exit", True)
        eventually(lambda: server.started)
        key = {"Authorization": stage.tenant().headers["Authorization"]}
        scene = Scene(exits, listener.getsockname()[1], key, engine, stage.app.state.gateway)
        monkeypatch.setattr(exchange, "EngineStream", scene.note_stream)
        yield scene


@pytest.mark.parametrize("stream", [False, True])
def test_an_abandoned_request_keeps_its_place_until_its_first_token_and_is_billed(scene, stream):
    engine = scene.abandon(stream=stream)
    eventually(lambda: scene.abandoned)
    assert (scene.places, scene.used()) == (1, {})
    engine.put(tokens(1, finished=False))
    assert eventually(scene.used) == {"input_tokens": PROMPT_TOKENS, "output_tokens": 1}
    assert scene.places == 0


def test_an_abandoned_run_of_a_grader_is_billed_for_its_judge(scene):
    engine = scene.abandon(**GRADER_RUN)
    eventually(lambda: scene.abandoned)
    engine.put(tokens(1, finished=False))
    assert eventually(scene.used) == {"input_tokens": PROMPT_TOKENS, "output_tokens": 1}


def test_a_judges_call_that_times_out_is_billed(scene, monkeypatch):
    monkeypatch.setattr(calls, "CALL_SECONDS", 1)
    monkeypatch.setattr(calls, "CALL_TRIES", 1)
    _, engine = scene.send(BEGIN, **GRADER_RUN)
    eventually(lambda: scene.abandoned)
    engine.put(tokens(1, finished=False))
    assert eventually(scene.used) == {"input_tokens": PROMPT_TOKENS, "output_tokens": 1}


def test_an_engine_that_cannot_stop_some_prompts_is_left_at_the_first_token(scene):
    engine = scene.abandon(prompt=["a"] * 16)
    scene.answer(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n", None)
    engine.put(tokens(1, finished=False))
    assert eventually(scene.used) == {"input_tokens": PROMPT_TOKENS, "output_tokens": 1}


def test_a_short_wait_for_a_cold_start_is_kept_behind_a_long_prompt_that_waits_longer(scene, monkeypatch):
    monkeypatch.setattr(replicas, "ready_replicas", lambda *_: [])
    monkeypatch.setattr(preparation, "MAX_MILLISECONDS", 1)
    body = BODY | {"prompt": "a" * preparation.CHARACTERS_A_MILLISECOND}
    scene.begin(body=body)
    eventually(lambda: scene.places)
    reply = scene.http.post("/v1/completions", json=body, headers={"Tunery-Cold-Start-Seconds": "0"}, timeout=10)
    assert reply.status_code == 503 and "still starting" in reply.text


def test_a_whole_answer_that_its_own_request_makes_fail_is_billed(scene):
    refusal = b'data: {"error": {"message": "It takes too long.", "code": 400}}\n\n'
    assert scene.ask([BEGIN, tokens(5, finished=False), refusal, None]).status_code == 400
    assert eventually(scene.used) == {"input_tokens": PROMPT_TOKENS, "output_tokens": 5}


def test_a_request_that_only_waited_for_its_turn_costs_nothing(scene):
    client, _ = scene.send()
    client.close()
    eventually(lambda: not scene.places)
    assert scene.used() == {}


def test_a_whole_answer_is_billed_once_if_an_engine_dies_and_not_at_all_if_it_fails(scene):
    cut_off = [BEGIN, tokens(5, "lost", finished=False), None]
    failed = [BEGIN, tokens(5, finished=False), b'data: {"error": {"message": "", "code": 500}}\n\n', None]
    assert scene.ask(*[cut_off] * upstream.MAX_SENDS).status_code == scene.ask(failed).status_code == 503
    assert scene.used() == {}
    assert scene.ask(cut_off, [BEGIN, tokens(2), None]).json()["choices"][0]["text"] == "xx"
    assert scene.used() == {"input_tokens": PROMPT_TOKENS, "output_tokens": 2}


@pytest.mark.parametrize("stream", [False, True])
def test_an_unread_answer_is_billed_and_counts_against_its_tenant_until_the_client_goes(scene, monkeypatch, stream):
    monkeypatch.setattr(answer_memory, "MAX_BYTES_PER_TENANT", 21 * MB)
    client, _ = scene.send(BEGIN, tokens(20, "x" * MB), None, stream=stream)
    assert eventually(scene.used)["output_tokens"] == 20
    refusal = scene.http.post("/v1/completions", json=BODY)
    assert (scene.places, refusal.status_code) == (1, 429)
    assert "unread answers" in refusal.text
    client.close()
    eventually(lambda: not scene.places)
    assert scene.held_bytes == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_reads_nothing_is_dropped_with_its_buffer(scene, monkeypatch, stream):
    monkeypatch.setattr(stalled_clients, "STALLED_SECONDS", 0.1)
    client, _ = scene.send(BEGIN, tokens(20, "x" * MB), None, stream=stream)
    eventually(lambda: scene.used() and not scene.places)
    assert scene.held_bytes == 0
    client.settimeout(30)
    assert len(client.makefile("rb").read()) < 20 * MB


@pytest.mark.parametrize(("limit", "status"), [("MAX_BYTES_PER_ANSWER", 400), ("MAX_BYTES_PER_TENANT", 429)])
def test_an_answer_that_outgrows_a_limit_is_ended_and_billed(scene, monkeypatch, limit, status):
    monkeypatch.setattr(answer_memory, limit, 2 * MB)
    assert scene.ask([BEGIN, tokens(3, "x" * MB, finished=False)]).status_code == status
    assert eventually(scene.used) == {"input_tokens": PROMPT_TOKENS, "output_tokens": 3}
    assert (scene.places, scene.held_bytes) == (0, 0)
    assert scene.ask([BEGIN, tokens(1, "x" * MB), None]).is_success  # with fewer tokens, as the refusal advises
