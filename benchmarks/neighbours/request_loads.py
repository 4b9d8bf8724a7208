"""Requests that are costly before or after generation: schemas, long prompts, and answers that are never read."""

import itertools
import json
import socket
import time
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil

from benchmarks.neighbours.scene import Load, without_pause
from tests.support.server import eventually

ROUTE = "/v1/chat/completions"
MB = 2**20
_serial = itertools.count()


def chat(scene, **options):
    return {"model": scene.entry.id, "messages": [{"role": "user", "content": "Tell a story."}], **options}


def enforcing(schema):
    """Return a `response_format` that no earlier request had, so that nothing about it is remembered."""
    return {"type": "json_schema", "json_schema": {"schema": {**schema, "title": str(next(_serial))}}}


def fields(count, prefix=""):
    return {"type": "object", "properties": {f"{prefix}{number:x}": {} for number in range(count)}}


def abandoning(make_body, route=ROUTE, patience=1.0):
    """Return a load that keeps eight requests going, and abandons each that takes longer than `patience` seconds."""

    @contextmanager
    def running(scene):
        def send():
            with suppress(httpx.TimeoutException):
                scene.noisy.http.post(route, json=make_body(scene), timeout=patience)
            time.sleep(0.5)  # keeps within the limit of 1,000 requests a minute

        with without_pause(send, 8):
            time.sleep(3)
            yield

    return running


def refused_schema(scene):
    """Return a chat with, in turn, too many properties and patterns that use up a whole trial."""
    patterns = {"patternProperties": {f"^{number:06}.*x$": {} for number in range(900)}}
    return chat(scene, response_format=enforcing(fields(6000) if next(_serial) % 4 else patterns), max_tokens=8)


def slow_to_build(scene):
    """Return a chat whose grammars take nearly as long to build as is allowed."""
    schema = {"type": "object", "properties": {name: fields(100, name) for name in "abcdefghij"}}
    return chat(scene, response_format=enforcing(schema), n=3, max_tokens=8)


def slow_for_each_token(scene):
    """Return a chat whose pattern passes its trial, and keeps the grammar building new states."""
    schema = {"type": "string", "pattern": "^.*[aeiou].{12}~~~~$"}
    return chat(scene, response_format=enforcing(schema), n=16, max_tokens=64)


def overlong_prompts(scene):
    """Return a request whose prompts the engine must tokenise before it can refuse them."""
    return {"model": scene.entry.id, "prompt": ["a1" * 8 * scene.entry.context_length] * 16}


@contextmanager
def unread_answers(scene):
    """Ask for large answers, whole and streamed, and read none. Print how much the server's memory grew."""
    server = psutil.Process(scene.server.process.pid)
    before = server.memory_info().rss
    with ExitStack() as clients:
        for number in range(16):
            never_ending = enforcing({"type": "string", "minLength": 10_000})
            options = {"n": 16, "max_tokens": 24, "logprobs": True, "top_logprobs": 20, "stream": number % 2 == 1}
            body = json.dumps(chat(scene, response_format=never_ending, **options))
            client = clients.enter_context(socket.socket())
            # With small segments and a small window, the kernel takes little of an answer off the server's hands.
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
            client.connect(("127.0.0.1", scene.server.port))
            head = f"Host: a\r\nAuthorization: Bearer {scene.noisy.key}\r\nContent-Length: {len(body)}"
            client.sendall(f"POST {ROUTE} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        eventually(lambda: scene.noisy.used("output_tokens"), 600)
        yield
        grown = (server.memory_info().rss - before) / MB
        print(f"With {scene.noisy.used('output_tokens'):,} tokens unread, the server's memory grew by {grown:.0f} MB.")


LOADS = [
    Load("refused schemas", abandoning(refused_schema)),
    Load("schemas slow to build", abandoning(slow_to_build)),
    Load("schemas slow for each token", abandoning(slow_for_each_token, patience=10)),
    Load("overlong prompts", abandoning(overlong_prompts, "/v1/completions")),
    Load("unread answers", unread_answers),
]
