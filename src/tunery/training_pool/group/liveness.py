"""Tells a process that is alive from one that is frozen or cut off, and one that is loading from one that is hung."""

import resource

from tunery.training_pool.group.rendezvous import START_SECONDS

TICK_SECONDS = 0.5  # between two statuses, and between two looks at them
_PAGES_OF_WORK = 1024
_BLOCKS_IN_A_PAGE = 8


class Silence:
    """Measures how long another process has given no sign of life.

    It counts the watcher's own ticks, not the clock's time, so that a watcher that was itself held up blames nobody.
    """

    def __init__(self, limit_seconds: float) -> None:
        self._limit_seconds = limit_seconds
        self._signs = 0
        self._ticks = 0

    def tick(self, signs: int) -> str | None:
        """Note how many signs of life there have been so far. If the process is lost, return how, as a predicate."""
        self._ticks = self._ticks + 1 if signs == self._signs else 0
        self._signs = signs
        seconds = self._ticks * TICK_SECONDS
        if not signs:
            return f"could not be reached within {START_SECONDS:g} seconds" if seconds > START_SECONDS else None
        if seconds > self._limit_seconds:
            return f"was silent for {self._limit_seconds:g} seconds, so it is frozen or cut off"
        return None


def work_done() -> int:
    """Return a number that rises while this process downloads or loads weights, which no library reports.

    It follows the pages that the process has touched, read and written. A hung process has next to none.
    """
    usage = resource.getrusage(resource.RUSAGE_SELF)
    pages = usage.ru_minflt + usage.ru_majflt + (usage.ru_inblock + usage.ru_oublock) // _BLOCKS_IN_A_PAGE
    return pages // _PAGES_OF_WORK
