import threading
import time
from collections import Counter

import pytest

from tests.support.tasks import REAL_MODEL
from tunery.core import leases
from tunery.core.leases import LeaseLostError, claim, release, step_once, wake
from tunery.serving.pools.tables import PoolRow


@pytest.fixture
def db(platform):
    add(platform.db, "a")
    return platform.db


def add(db, *ids):
    with db.write() as session:
        session.add_all(PoolRow(id=each, base_model_id=REAL_MODEL, demand_at=0, next_run_at=0) for each in ids)


def test_a_claimed_row_is_nobody_elses_until_released(db):
    lease = claim(db, PoolRow)
    assert claim(db, PoolRow) is None
    release(lease, 0)
    assert claim(db, PoolRow).row.id == "a"


def test_an_expired_lease_passes_on_and_its_old_holder_can_write_nothing(db, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.01)
    old = claim(db, PoolRow)
    time.sleep(0.02)
    monkeypatch.undo()
    new = claim(db, PoolRow)
    with pytest.raises(LeaseLostError), old.write():
        pass
    release(old, 0)
    with new.write() as (_, row):
        assert row.lease_token == new.row.lease_token


def test_a_wake_during_a_step_is_not_lost(db):
    lease = claim(db, PoolRow)
    with db.write() as session:
        wake(session.get(PoolRow, "a"))
    assert claim(db, PoolRow) is None
    release(lease, None)
    release(claim(db, PoolRow), None)
    assert claim(db, PoolRow) is None


def test_a_step_that_raises_is_tried_again(db, monkeypatch):
    monkeypatch.setattr(leases, "ERROR_DELAY_SECONDS", 0)
    assert step_once(db, PoolRow, lambda lease: 1 / 0)
    assert claim(db, PoolRow)


def test_racing_reconcilers_step_each_row_once(db):
    add(db, *map(str, range(100)))
    stepped = []

    def drain():
        while step_once(db, PoolRow, lambda lease: stepped.append(lease.row.id)):
            pass

    threads = [threading.Thread(target=drain) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert Counter(Counter(stepped).values()) == {1: 101}
