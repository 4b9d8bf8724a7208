"""Runs the sampling and grading of later steps while the learner is still at an earlier one."""

import math
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from tunery.schemas.hyperparameters import Hyperparameters

Item = TypeVar("Item")


def steps_to_start(step: int, has_learned: bool, settings: Hyperparameters, total_steps: int) -> range:
    """Return the steps that may be under way while the job is at `step`, before or after it has learned from it.

    They stop at the next pause for review, where the grader may be revised.
    """
    review_every = settings.review_every or total_steps
    next_pause = min(total_steps, math.ceil(step / review_every) * review_every)
    if has_learned and not settings.max_staleness:
        return range(0)  # a synchronous job reports, validates and saves first
    first = step + has_learned
    return range(first, min(first + settings.max_staleness, next_pause) + 1)


class Versions:
    """Converts the pool's versions, which count the optimiser's updates, into steps."""

    def __init__(self, version: int) -> None:
        self._after_each_step = [version]

    def add_step(self, version: int) -> None:
        self._after_each_step.append(version)

    def staleness(self, version: int) -> int:
        """Return the staleness, in steps, of an answer that was sampled by this version of the weights."""
        return len(self._after_each_step) - bisect_right(self._after_each_step, version)


class Prefetched(Generic[Item]):
    """Runs an iterator to its end on a thread of its own, and keeps its items and its error until they are read."""

    def __init__(self, items: Iterator[Item]) -> None:
        self._results: SimpleQueue[Item | Exception] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=[items], name="rollouts", daemon=True)
        self._thread.start()

    def read(self, on_progress: Callable[[], None]) -> Iterator[Item]:
        """Yield the items as they come. `on_progress` is called for each, and every second, and may raise.

        Each answer has its own time limit, so a long wait is not a hang.
        """
        while True:
            on_progress()
            try:
                result = self._results.get(timeout=1)
            except Empty:
                continue
            if isinstance(result, StopIteration):
                return
            if isinstance(result, Exception):
                raise result
            yield result

    def join(self) -> None:
        self._thread.join()

    def _run(self, items: Iterator[Item]) -> None:
        try:
            while True:
                self._results.put(next(items))
        except Exception as ending:
            self._results.put(ending)
