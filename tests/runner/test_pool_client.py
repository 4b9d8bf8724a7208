"""What a runner does on its side of a training pool. The pool's slowness and its faults are staged."""

import threading
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tunery.engine.attempt import Attempt
from tunery.runner import __main__ as program
from tunery.runner import pool_client
from tunery.runner.training import loop


@pytest.mark.parametrize(("device", "name"), [("cpu", "machine"), ("cuda", "GPU")])
def test_a_runner_starts_unbilled_and_names_what_ran_out_of_memory(monkeypatch, device, name):
    def train(attempt, _):
        assert attempt.unbilled
        raise pool_client.PoolOutOfMemoryError

    monkeypatch.setattr(loop, "train", train)
    spec = SimpleNamespace(tinker_layers=None, base_model=SimpleNamespace(hardware=SimpleNamespace(device=device)))
    error = program.run_within_memory("train", SimpleNamespace(spec=lambda _: spec, unbilled=False)).error
    assert error.code == "out_of_memory"
    assert error.message.startswith(f"The {name} ran out of memory.") and error.message.endswith(f"a larger {name}.")


class PausedAttempt(Attempt):
    """An attempt that has no control plane, and is told to pause. It keeps whether each heartbeat was unbilled."""

    def __init__(self):
        self.unbilled, self.pausing, self.started, self.heartbeats = True, True, 0, []

    def send_heartbeat(self):
        self.heartbeats.append(self.unbilled)


@pytest.mark.parametrize("checkpoint_step", [None, 1])
def test_the_wait_for_a_pool_ends_with_an_unbilled_heartbeat(monkeypatch, checkpoint_step):
    """A heartbeat says whether all the time since the last one is billed."""
    monkeypatch.setattr(loop, "open_adapter", Mock())
    monkeypatch.setattr(loop, "Reinforcement", Mock())
    monkeypatch.setattr(loop, "choose_held_out", lambda *_: {})
    attempt, spec = PausedAttempt(), Mock(files={}, checkpoint_step=checkpoint_step, total_steps=2)
    with ExitStack() as stack:
        assert not loop.Training(attempt, spec, stack, threading.Event()).run()
    assert attempt.heartbeats == [True, False]


def test_a_runner_asks_seldom_for_a_pool_that_waits_an_hour_for_its_machine(monkeypatch):
    times = [0.0]
    clock = SimpleNamespace(monotonic=lambda: times[-1], sleep=lambda seconds: times.append(times[-1] + seconds))
    monkeypatch.setattr(pool_client, "time", clock)
    attempt = SimpleNamespace(get=lambda _: b'{"url": "u", "token": "t"}' if times[-1] > 3600 else b"")
    assert pool_client.wait_for_pool(attempt, lambda: None).token == "t"
    assert times[1] <= 0.1 and len(times) < 2100
