"""Fixtures that start a training pool's replica in this process."""

import pytest

from tests.support.replica import Replica
from tunery.engine.model import load_model


@pytest.fixture
def start_replica(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    started = []

    def start(model, **options):
        started.append(Replica(model, tmp_path / f"replica-{len(started)}", **options))
        return started[-1]

    yield start
    for replica in started:
        replica.close()
        assert not replica.faults


@pytest.fixture
def replica(start_replica, tiny_entry):
    return start_replica(load_model(tiny_entry))
