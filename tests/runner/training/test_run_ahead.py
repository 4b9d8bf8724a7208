"""Which steps run ahead, how stale their answers are, and when a job is advised to run ahead."""

import threading

import pytest

from tunery.runner.training.run_ahead import Prefetched, Versions, steps_to_start
from tunery.runner.training.staleness_advice import StalenessAdvice, StepTime
from tunery.schemas.hyperparameters import Hyperparameters


@pytest.mark.parametrize(
    ("step", "settings", "before", "after"),
    [
        (3, {}, [3], []),
        (3, {"max_staleness": 2}, [3, 4, 5], [4, 5, 6]),
        (9, {"max_staleness": 2}, [9, 10], [10]),
        (10, {"max_staleness": 2}, [10], []),
        (3, {"max_staleness": 2, "review_every": 4}, [3, 4], [4]),
        (4, {"max_staleness": 2, "review_every": 4}, [4], []),
        (5, {"max_staleness": 2, "review_every": 4}, [5, 6, 7], [6, 7, 8]),
    ],
)
def test_steps_run_ahead_by_max_staleness_and_not_past_a_review_or_the_end(step, settings, before, after):
    started = [list(steps_to_start(step, learned, Hyperparameters(**settings), 10)) for learned in (False, True)]
    assert started == [before, after]


def test_staleness_counts_steps_and_not_updates():
    versions = Versions(10)  # as a checkpoint left it
    for version in (12, 12, 14):  # two updates a step, and a step with no signal
        versions.add_step(version)
    assert [versions.staleness(version) for version in (14, 13, 12, 11, 10)] == [0, 1, 1, 3, 3]


def test_work_ahead_goes_on_unread_and_its_error_waits_for_the_reader():
    def items():
        yield 1
        raise ZeroDivisionError

    prefetched = Prefetched(items())
    prefetched.join()
    read = prefetched.read(lambda: None)
    assert next(read) == 1
    with pytest.raises(ZeroDivisionError):
        next(read)


def test_waiting_for_a_slow_grader_counts_as_progress():
    progress = threading.Semaphore(0)
    items = (all(progress.acquire(timeout=60) for _ in range(2)) for _ in range(1))
    assert list(Prefetched(items).read(progress.release)) == [True]


@pytest.mark.parametrize(
    ("time", "settings", "suggested"),
    [
        (StepTime(on_pool=10, idle=10, least=1), {}, [1]),
        (StepTime(on_pool=10, idle=25, least=1), {}, [3]),
        (StepTime(on_pool=1, idle=100, least=1), {}, [4]),
        (StepTime(on_pool=1, idle=100, least=1), {"review_every": 3}, [2]),
        (StepTime(on_pool=10, idle=11, least=11), {}, [1]),
        (StepTime(on_pool=10, idle=10, least=1), {"max_staleness": 1}, [3]),
        pytest.param(StepTime(on_pool=30, idle=10, least=1), {}, [], id="it waits for its turn on the pool"),
        pytest.param(StepTime(on_pool=1, idle=10, least=10), {}, [], id="the grader can go no faster"),
        pytest.param(StepTime(on_pool=0.01, idle=0.1, least=0), {}, [], id="the wait is brief"),
        pytest.param(StepTime(on_pool=1, idle=10, least=1), {"review_every": 1}, [], id="each step is reviewed"),
        pytest.param(StepTime(on_pool=1, idle=10, least=1), {"max_staleness": 6}, [], id="it is high already"),
    ],
)
def test_a_job_that_mostly_waits_is_advised_once_and_only_if_that_would_help(time, settings, suggested):
    advice = StalenessAdvice(Hyperparameters(**settings), 20)
    events = filter(None, [advice.after_step(time) for _ in range(20)])
    assert [event.data["suggested_max_staleness"] for event in events] == suggested
