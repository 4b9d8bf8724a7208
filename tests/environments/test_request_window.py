"""How many requests an HTTP environment has at once."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.server import eventually
from tunery.environments.backends import open_environment
from tunery.environments.request_window import MAX_IN_LINE, MAX_REQUESTS
from tunery.graders.types import Host
from tunery.schemas.calls import CallReply
from tunery.schemas.environments import HttpEnvironment

DESCRIPTION = '{"tools": [{"type": "function", "function": {"name": "wait"}}]}'


@pytest.fixture
def service():
    """A service that answers a `reset` at once, and holds each `call` until the test ends."""
    held = []
    opened = threading.Event()

    def answer(call):
        if call.body["action"] == "call":
            held.append(call)
            opened.wait()
        return CallReply(text=DESCRIPTION)

    definition = HttpEnvironment(type="http", url="http://service.test")
    with (
        ThreadPoolExecutor(2 * MAX_REQUESTS) as threads,
        open_environment(definition, Host(None, 5, answer)) as opening,
    ):
        yield SimpleNamespace(held=held, send=lambda action: threads.submit(opening.send, {"action": action}, 60))
        opened.set()


def test_a_service_that_answers_nothing_gets_only_a_short_line(service):
    for _ in range(MAX_IN_LINE):
        service.send("call")
    eventually(lambda: len(service.held) == MAX_IN_LINE)
    with pytest.raises(TimeoutError):
        service.send("reset").result(0.1)


def test_slow_calls_that_others_overtake_hold_up_no_request_until_there_are_too_many(service):
    for count in range(4, MAX_REQUESTS + 1, 4):
        assert not service.send("reset").result(60).error
        for _ in range(4):
            service.send("call")
        eventually(lambda count=count: len(service.held) == count)
    with pytest.raises(TimeoutError):
        service.send("reset").result(0.1)
