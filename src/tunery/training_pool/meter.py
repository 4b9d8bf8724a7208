"""Divides a training pool's time between the adapters that it works for. Tenants are billed these shares."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tunery.schemas.pool_operations import KEPT_STEPS


class Account(NamedTuple):
    """What time is spent on: an adapter's samplings for one of its steps, or with no step its ordered operations."""

    adapter_id: str
    step: int | None = None


@dataclass
class _Usage:
    """One adapter's seconds."""

    operations: float = 0
    samplings: float = 0
    by_step: dict[int, float] = field(default_factory=dict)  # of the samplings for its latest steps
    unreported: dict[int, float] = field(default_factory=dict)  # by step

    def add(self, step: int | None, seconds: float) -> None:
        if step is None:
            self.operations += seconds
            return
        self.samplings += seconds
        self.unreported[step] = self.unreported.get(step, 0) + seconds
        self.by_step[step] = self.by_step.get(step, 0) + seconds
        if len(self.by_step) > KEPT_STEPS:
            del self.by_step[min(self.by_step)]


class Meter:
    """Gives each moment to the activities that are going on in it, in equal parts, so no moment counts twice.

    An activity, such as a pass or a batch, works for one account or several. They divide its part by their weights.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._activities: dict[Hashable, Mapping[Account, float]] = {}
        self._usage: defaultdict[str, _Usage] = defaultdict(_Usage)
        self._busy_seconds = 0.0
        self._counted_to = clock()

    def start(self, activity: Hashable, weights: Mapping[Account, float]) -> None:
        """Begin an activity, or change whom it works for."""
        with self._lock:
            self._count()
            self._activities[activity] = weights

    def stop(self, activity: Hashable) -> None:
        with self._lock:
            self._count()
            self._activities.pop(activity, None)

    def read(self) -> tuple[dict[str, float], float]:
        """Return each adapter's seconds so far, and the seconds in which the pool has worked for anyone."""
        with self._lock:
            self._count()
            return {each: usage.operations + usage.samplings for each, usage in self._usage.items()}, self._busy_seconds

    def operation_seconds(self, adapter_id: str) -> float:
        """Return the seconds of an adapter's ordered operations so far."""
        with self._lock:
            return self._usage_of(adapter_id).operations

    def seconds_until(self, adapter_id: str, step: int | None) -> float:
        """Return an adapter's seconds so far, less those of its samplings for any steps after `step`."""
        with self._lock:
            usage = self._usage_of(adapter_id)
            ahead = sum(seconds for each, seconds in usage.by_step.items() if step is not None and each > step)
            return usage.operations + max(0, usage.samplings - ahead)

    def pop_sampling_seconds(self, adapter_id: str) -> dict[int, float]:
        """Return the seconds of an adapter's samplings since they were last asked for, by step."""
        with self._lock:
            usage = self._usage_of(adapter_id)
            seconds = usage.unreported
            usage.unreported = {}
            return seconds

    def forget(self, adapter_id: str) -> None:
        with self._lock:
            self._usage.pop(adapter_id, None)

    def _usage_of(self, adapter_id: str) -> _Usage:
        self._count()
        return self._usage.get(adapter_id) or _Usage()

    def _count(self) -> None:
        now = self._clock()
        elapsed = now - self._counted_to
        self._counted_to = now
        self._busy_seconds += elapsed if self._activities else 0
        for weights in self._activities.values():
            total = sum(weights.values()) * len(self._activities)
            for account, weight in weights.items():
                if weight:
                    self._usage[account.adapter_id].add(account.step, elapsed * weight / total)
