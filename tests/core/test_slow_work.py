"""Whose slow work runs, and how it is stopped."""

import threading
from concurrent.futures import Future

import pytest

from tunery.core import slow_work
from tunery.core.errors import ApiError
from tunery.core.slow_work import SlowWork, Work


class Scene:
    """Submits work that hangs until it is abandoned."""

    def __init__(self):
        self.slow_work = SlowWork()
        self.results = {}
        self.started = {}

    def submit(self, tenant):
        work = Work(tenant)
        started = self.started[work] = threading.Event()

        def hang():
            started.set()
            slow_work.current().wait_for(Future())

        self.results[work] = self.slow_work.submit(work, hang)
        return work

    def runs(self, work):
        return self.started[work].wait(30)

    def abandon(self, work):
        self.slow_work.abandon(work)
        assert self.results[work].exception(30).status == 499


@pytest.fixture
def scene():
    scene = Scene()
    yield scene
    for work in scene.results:
        scene.slow_work.abandon(work)


def test_busy_tenants_leave_room_for_a_quiet_one(scene):
    noise = [scene.submit(tenant) for tenant in "abcde" for _ in range(4)]
    assert scene.slow_work.submit(Work("quiet"), lambda: "done").result(30) == "done"
    assert not scene.started[noise[-1]].is_set()
    with pytest.raises(ApiError, match="You have 4 graders") as refusal:
        scene.submit("e")
    assert (refusal.value.status, refusal.value.retry_after) == (429, 1)


def test_a_free_place_goes_to_the_tenant_with_the_least_running(scene, monkeypatch):
    monkeypatch.setattr(slow_work, "MAX_AT_ONCE", 2)
    first, other, second, left, latecomer = map(scene.submit, "abacd")
    assert scene.runs(first) and scene.runs(other)
    scene.abandon(left)
    scene.abandon(other)
    assert scene.runs(latecomer)
    assert not scene.started[second].is_set() and not scene.started[left].is_set()
    scene.abandon(first)
    assert scene.runs(second)


def test_only_one_of_a_tenants_runs_has_the_foreground(scene, monkeypatch):
    monkeypatch.setattr(slow_work, "FOREGROUND_SECONDS", 3600)
    assert [scene.submit(tenant).in_background for tenant in "aab"] == [False, True, False]


def test_a_long_loop_ends_at_the_deadline(monkeypatch):
    monkeypatch.setattr(slow_work, "MAX_SECONDS", 0.02)
    endless = SlowWork().submit(Work("a", "Use less."), lambda: sum(slow_work.paced(iter(int, 1))))
    assert endless.exception(30).message == "This took more than 0.02 seconds. Use less."
