"""Suggests a higher `max_staleness` to a job that spends most of its time waiting for graders or tools."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from tunery.environments.request_window import MAX_REQUESTS
from tunery.schemas.attempts import EventReport
from tunery.schemas.calls import Call, CallReply
from tunery.schemas.hyperparameters import Hyperparameters

STEPS_MEASURED = 3
LEAST_IDLE_SECONDS = 1.0  # in a step. A shorter wait is not worth a message
LEAST_SPEED_UP = 1.3
MOST_SUGGESTED = 4  # staler answers gain little more speed, and teach less


@dataclass(frozen=True)
class StepTime:
    """How a step's time was spent."""

    on_pool: float  # sampling or learning, with any wait for a turn
    idle: float  # with nothing on the pool, because the job waited for graders or tools
    least: float  # what the graders and tools would take if they were always kept busy


class ServiceTime:
    """Times the requests to an environment that is an HTTP service, which gets at most `MAX_REQUESTS` at a time."""

    def __init__(self, send: Callable[[Call], CallReply]) -> None:
        self._send = send
        self._lock = threading.Lock()
        self._seconds = 0.0

    def call(self, call: Call) -> CallReply:
        began = time.monotonic()
        reply = self._send(call)
        with self._lock:
            self._seconds += time.monotonic() - began
        return reply

    def pop_least_seconds(self) -> float:
        """Return the least time that the requests since the last call could have taken, had they all come at once."""
        with self._lock:
            seconds = self._seconds
            self._seconds = 0
        return seconds / MAX_REQUESTS


class StalenessAdvice:
    """Watches an attempt's steps, and gives at most one suggestion."""

    def __init__(self, settings: Hyperparameters, total_steps: int) -> None:
        self._staleness = settings.max_staleness
        # No step runs ahead past a pause for review, or past the end.
        self._most = min(MOST_SUGGESTED, (settings.review_every or total_steps) - 1, total_steps - 1)
        self._steps: deque[StepTime] = deque(maxlen=STEPS_MEASURED)
        self._steps_to_skip = 1 + self._staleness  # in these the workers start, and nothing has run ahead yet
        self._has_advised = False

    def after_step(self, latest: StepTime) -> EventReport | None:
        if self._steps_to_skip:
            self._steps_to_skip -= 1
            return None
        self._steps.append(latest)
        if self._has_advised or len(self._steps) < STEPS_MEASURED:
            return None
        on_pool = fmean(step.on_pool for step in self._steps)
        idle = fmean(step.idle for step in self._steps)
        if idle < max(on_pool, LEAST_IDLE_SECONDS):
            return None
        # With n steps under way, one ends every nth of the time that each takes, unless something is fully used.
        seconds = on_pool + idle
        seconds_under_way = seconds * (self._staleness + 1)
        least = max(on_pool, fmean(step.least for step in self._steps), seconds_under_way / (self._most + 1))
        if seconds < LEAST_SPEED_UP * least:
            return None
        suggested = min(self._most, math.ceil(seconds_under_way / least) - 1)
        self._has_advised = True
        message = (
            f"The job spends {idle / seconds:.0%} of each step waiting for graders or tools. With max_staleness="
            f"{suggested} it would sample and grade later steps meanwhile, and its steps could be up to "
            f"{seconds / least:.1f} times as fast. Set that in a fork, or in your next job."
        )
        return EventReport(key="max-staleness", message=message, data={"suggested_max_staleness": suggested})
