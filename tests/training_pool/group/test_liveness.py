"""How the leader tells a lost follower from a slow one."""

import mmap
from contextlib import suppress

from tunery.training_pool.group.liveness import TICK_SECONDS, Silence, work_done
from tunery.training_pool.group.rendezvous import START_SECONDS


def ticks_until_lost(silence, signs):
    return next((ticks, how) for ticks in range(1, 10_000) if (how := silence.tick(signs)))


def test_each_sign_of_life_starts_the_limit_afresh():
    silence = Silence(10)
    assert not any(silence.tick(signs) for signs in (1, 2, 3) for _ in range(int(10 / TICK_SECONDS)))
    assert ticks_until_lost(silence, 4) == (
        10 / TICK_SECONDS + 2,
        "was silent for 10 seconds, so it is frozen or cut off",
    )


def test_a_process_that_never_arrives_has_a_longer_limit():
    ticks, how = ticks_until_lost(Silence(10), 0)
    assert ticks == START_SECONDS / TICK_SECONDS + 1
    assert how == "could not be reached within 300 seconds"


def test_filling_memory_counts_as_work():
    before = work_done()
    with mmap.mmap(-1, 2048 * mmap.PAGESIZE) as memory:
        with suppress(OSError):  # a kernel with no huge pages refuses this
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(2048)
    assert work_done() > before
