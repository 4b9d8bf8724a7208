"""Checkpoints upload while training goes on, and the time is billed once."""

import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.server import eventually
from tunery.runner.training.checkpointing import Checkpointer
from tunery.runner.training.stopwatch import Stopwatch
from tunery.schemas.attempts import CHECKPOINT_FILES, Manifest


class SlowStore:
    """An attempt whose uploads wait until the runner waits for them, and the learner whose files they are."""

    def __init__(self):
        self.open, self.uploaded, self.committed, self.step = threading.Event(), [], [], 0
        self.waits = []  # when the runner began each wait

    def save(self, folder, step):
        folder.mkdir()
        for name in CHECKPOINT_FILES:
            (folder / name).write_text(str(self.step))

    def upload(self, name, path):
        assert self.open.wait(30)
        self.uploaded.append((name.partition("/")[0], path.read_text()))

    def post(self, route, manifest):
        self.committed.append(manifest)

    @contextmanager
    def not_billed(self):
        self.waits.append(time.monotonic())
        time.sleep(0.5)
        self.open.set()
        yield
        self.open.clear()

    def send_heartbeat(self):
        pass

    progress = send_heartbeat


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = SlowStore()
    store.checkpointer = Checkpointer(store, Stopwatch(0))
    return store


def save(store, step, in_background):
    store.step = step
    store.checkpointer.save(store, Manifest(step=step, metrics={}, trained_tokens=1), in_background)


def test_training_goes_on_during_an_upload_and_waits_unbilled_for_the_next(store):
    began = time.monotonic()
    save(store, 1, in_background=True)
    time.sleep(0.05)
    store.checkpointer.check()
    assert store.committed == []
    save(store, 2, in_background=False)
    first, second = store.committed
    assert (first.step, second.step, second.later_seconds) == (1, 2, 0)
    assert 0.05 <= first.later_seconds <= store.waits[0] - began
    assert store.uploaded == [("1", "1")] * 3 + [("2", "2")] * 3 and not Path("outputs").exists()


def test_an_upload_that_is_refused_stops_the_job(store):
    store.upload = lambda *_: 1 / 0
    save(store, 1, in_background=True)
    with pytest.raises(ZeroDivisionError):
        eventually(store.checkpointer.check, 10)


@pytest.mark.parametrize(("ending", "billed"), [("crash", 6), ("finish", 10)])
def test_steps_run_during_an_upload_are_billed_only_with_their_own_checkpoint(stage, ending, billed):
    job = stage.admit(stage.submit(client := stage.tenant(), compute="dedicated"))
    stage.observe_seconds(job, 10)
    stage.checkpoint(job, 2, later_seconds=4).raise_for_status()
    getattr(stage, ending)(job)
    lines = client.get("/v1/usage").json()["data"]
    assert sum(line["quantity"] for line in lines if line["meter"] == "training_seconds") == billed
