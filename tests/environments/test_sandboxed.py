"""How a Python environment's episodes share real workers. A call to `wait` lasts until the test opens its gate."""

import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.support.server import eventually
from tunery.environments import sandboxed
from tunery.environments.backends import open_environment
from tunery.graders.sandbox.local import LocalSandboxes
from tunery.graders.types import Host
from tunery.schemas.environments import PythonEnvironment

SOURCE = """
import os, pathlib, random, time

draws = []

def draw() -> list:
    draws.append(random.random())
    return draws

def worker() -> int:
    return os.getpid()

def wait(busily: bool = False):
    open("../began", "w").close()
    while not pathlib.Path(__file__).with_name("gate").exists():
        busily or time.sleep(0.01)

def reward(sample, item):
    return len(draws)
"""


@pytest.fixture
def scene(tmp_path, monkeypatch):
    """Two episodes, `slow` and `other`, in one worker on a machine with one core and plenty of memory."""
    monkeypatch.setattr(sandboxed, "usable_cores", lambda: 1)
    monkeypatch.setattr(sandboxed, "_machine_has_room", lambda: True)
    zipfile.ZipFile(tmp_path / "bundle.zip", "w").close()
    host = Host(LocalSandboxes(tmp_path, download=lambda _: tmp_path / "bundle.zip"), 5, None)
    definition = PythonEnvironment(type="python", source=SOURCE, bundle=f"bundle-{'0' * 32}")
    with ThreadPoolExecutor() as threads, open_environment(definition, host) as environment:
        environment.adds_workers = True

        def send(episode, action, name="", **arguments):
            request = {"item": {}, "seed": 0, "sample": {}, "name": name, "arguments": arguments}
            return threads.submit(environment.send, request | {"episode": episode, "action": action}, 120)

        def start_waiting(**arguments):
            waiting = send("slow", "call", "wait", **arguments)
            eventually(lambda: list(tmp_path.glob("grader-*/began")))
            return waiting

        @contextmanager
        def slow_call(**arguments):
            waiting = start_waiting(**arguments)
            yield
            assert not waiting.done()
            next(tmp_path.glob("bundle-*/")).joinpath("gate").touch()
            assert not waiting.result().error

        for episode in ("slow", "other"):
            send(episode, "reset").result()
        yield SimpleNamespace(
            environment=environment,
            send=send,
            start_waiting=start_waiting,
            slow_call=slow_call,
            workers=lambda: len(list(tmp_path.glob("grader-*"))),
        )


def result(future):
    return json.loads(json.loads(future.result().text)["result"])


def test_an_episode_behind_a_slow_call_goes_on_in_another_worker_with_its_state(scene):
    before = result(scene.send("other", "call", "draw"))
    with scene.slow_call():
        moved = [result(scene.send("other", "call", "draw")) for _ in range(2)][-1]
        assert json.loads(scene.send("other", "finish").result().text) == {"reward": 3}
        assert not scene.send("new", "reset").result().error
    assert moved[:1] == before and scene.workers() == 2
    assert [result(scene.send("slow", "call", "draw")) for _ in range(3)][-1] == moved


def test_an_episode_whose_calls_do_not_repeat_stays_in_its_worker(scene):
    before = result(scene.send("other", "call", "worker"))
    with scene.slow_call():
        held_up = scene.send("other", "call", "worker")
        eventually(lambda: not scene.environment._replays_alike)
    assert result(held_up) == before


@pytest.mark.parametrize(
    "lacking", [pytest.param("memory", marks=pytest.mark.services), pytest.param("cores", marks=pytest.mark.services)]
)
def test_no_worker_is_added_without_memory_or_a_core_and_queueing_is_not_the_calls_time(scene, monkeypatch, lacking):
    monkeypatch.setattr(sandboxed, "_machine_has_room", lambda: lacking != "memory")
    with scene.slow_call(busily=lacking == "cores"):
        held_up = scene.send("other", "call", "draw")
        with pytest.raises(TimeoutError):
            held_up.result(0.5)
        # The clock that times calls jumps by an hour while this one is queued.
        clock = sandboxed.time.monotonic
        jumped = SimpleNamespace(monotonic=lambda: clock() + 3600, sleep=sandboxed.time.sleep)
        monkeypatch.setattr(sandboxed, "time", jumped)
    assert held_up.result().seconds < 3600 and len(result(held_up)) == 1
    assert scene.workers() == 1


def test_closing_ends_a_call_that_is_running(scene):
    waiting = scene.start_waiting()
    scene.environment.close()
    assert "crashed, exited" in waiting.result().error and not scene.workers()
