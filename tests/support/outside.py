"""A stand-in for a paid outside model, and for a tenant's own service."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(text):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 3}}


class Outside(ThreadingHTTPServer):
    """`answer` takes a request's body. It returns a chat completion's text, or a status, a body and any headers."""

    request_queue_size = 64

    def __init__(self, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.root = f"http://{host}:{self.server_port}"
        self.url = f"{self.root}/v1"
        self.requests, self.raw, self.answer = [], [], None


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(raw := self.rfile.read(int(self.headers["Content-Length"])))
        self.server.raw.append((self.path, raw, dict(self.headers)))
        self.server.requests.append({"path": self.path, "key": self.headers["Authorization"], **body})
        said = self.server.answer(body)
        status, reply, *headers = completion(said) if isinstance(said, str) else said
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        with suppress(ConnectionError):  # the caller gave up waiting
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@contextmanager
def running(host="127.0.0.1"):
    with Outside(host) as outside:
        threading.Thread(target=outside.serve_forever, args=[0.02], daemon=True).start()
        yield outside
        outside.shutdown()
