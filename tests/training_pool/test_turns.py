"""Fair turns, and the division of a pool's time."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.server import eventually
from tunery.schemas.pool_operations import KEPT_STEPS
from tunery.schemas.pool_tickets import Ticket
from tunery.training_pool.meter import Account, Meter
from tunery.training_pool.turns import LEAD_SECONDS, Turns


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


_WEIGHTS = st.dictionaries(
    st.builds(Account, st.sampled_from("abc"), st.sampled_from([None, 1, 2])), st.integers(1, 9), min_size=1
)


@given(st.lists(st.tuples(st.integers(0, 2), st.none() | _WEIGHTS, st.floats(0, 100))))
def test_the_shares_add_up_to_the_time_in_which_the_pool_worked(changes):
    clock = Clock()
    meter = Meter(clock)
    going_on = set()
    worked = 0
    for activity, weights, seconds in changes:
        meter.start(activity, weights) if weights else meter.stop(activity)
        (going_on.add if weights else going_on.discard)(activity)
        clock.now += seconds
        worked += seconds * bool(going_on)
    shares, busy = meter.read()
    assert [sum(shares.values()), busy] == pytest.approx([worked, worked], abs=1e-9)


def test_the_meter_remembers_few_steps_however_many_there_have_been():
    clock = Clock()
    meter = Meter(clock)
    for step in range(1, 10_001):
        meter.start("sampling", {Account("a", step): 1})
        clock.now += 1
        assert meter.pop_sampling_seconds("a")[step] == 1
    assert [meter.seconds_until("a", step) for step in (9_991, 10_000, None)] == [9_991, 10_000, 10_000]
    assert len(meter._usage["a"].by_step) == KEPT_STEPS


def test_a_tenant_gets_an_equal_share_however_long_its_passes_and_however_many_its_jobs():
    clock = Clock()
    meter = Meter(clock)
    turns = Turns(meter, clock)
    passes = {Ticket("long", "a"): 3, Ticket("short", "b"): 0.1, Ticket("first", "c"): 0.5, Ticket("second", "c"): 0.5}

    def work(ticket):
        with turns.turn(ticket, threading.Event()) as offer:
            while clock.now < 300:
                clock.now += passes[ticket]
                offer()

    with ThreadPoolExecutor(4) as threads:
        with turns.turn(Ticket("start", "d"), threading.Event()):
            working = [threads.submit(work, ticket) for ticket in passes]
            eventually(lambda: len(turns._waiting) == 4)
        for each in working:
            each.result()
    shares = Counter(meter.read()[0])
    expected = {"long": 100, "short": 100, "first": 50, "second": 50}
    assert {name: shares[name] for name in expected} == pytest.approx(expected, abs=3 + 2 * LEAD_SECONDS)
