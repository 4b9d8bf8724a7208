"""Gives tenants fair turns at a training pool's model, which one pass uses at a time.

An adapter's operation runs on one thread and its samplings on another, and each holds the turn while it computes. After
each pass and each sampled token it offers the turn back. So a huge batch takes no more of the pool from its neighbours
than a small one.

Samplings can share a pass. The one that holds the turn then computes for those that wait, and all pay their part.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, Self

from tunery.schemas.pool_tickets import Ticket
from tunery.training_pool.meter import Account, Meter
from tunery.training_pool.openmp import release_workers

# How far a tenant may get ahead of one that waits. Changing turns less often keeps the CPU's caches warm.
LEAD_SECONDS = 1.0
# A tenant that is further ahead than this never goes first.
MAX_LEAD_SECONDS = 3.0
# An adapter's samplings go before its learning, since graders and tools wait for them. The learning goes first once it
# has waited for this many times `LEAD_SECONDS`.
OVERDUE_LEADS = 4


class AbandonedError(Exception):
    """The caller no longer wants the operation."""


class Steps(Protocol):
    """Work in short steps, each of which may also be a step of other work of its kind."""

    accounts: Mapping[Account, float]  # they divide its part of the next step's time by these weights

    def is_over(self) -> bool: ...

    def next_step(self, others: Sequence[Self]) -> Mapping[Self, float]:
        """Choose whom the next step is for, among this work and the others. They divide its time by the weights."""

    def take_step(self, members: Sequence[Self]) -> None: ...


@dataclass(eq=False)
class _Claim:
    ticket: Ticket
    abandoned: threading.Event
    is_brief: bool = False
    step: int | None = None  # the step of the sampling that a plain turn is for
    steps: Any = None
    seconds: float = 0  # its share of the time so far
    waits_since: float = 0
    is_over: bool = False

    @property
    def accounts(self) -> Mapping[Account, float]:
        return self.steps.accounts if self.steps else {Account(self.ticket.adapter_id, self.step): 1}


class Turns:
    """The turn goes to the tenant that has had the least time, and within a tenant to the longest-waiting operation.

    Time is remembered only as a lead over the others, so a tenant cannot save up turns while it is idle.

    That order alone would keep jobs in step, and the pool would stand idle while all of them waited for their graders.
    So brief operations go first, and so do samplings once they are half of all the operations. Half of the jobs then
    sample together and are graded, while the pool learns for the other half.
    """

    def __init__(self, meter: Meter, clock: Callable[[], float] = time.monotonic) -> None:
        self.progress = 0  # changes whenever the holder of the turn gets something done
        self._meter = meter
        self._clock = clock
        self._changed = threading.Condition()
        self._waiting: list[_Claim] = []
        self._holder: _Claim | None = None
        self._served: Mapping[_Claim, float] = {}  # those for whom the holder is computing, and their weights
        self._held_since = self._counted_to = 0.0
        self._used: dict[str, float] = {}  # by tenant
        self._floor = 0.0  # what a newcomer has used. It never falls, or each would be put ahead of the one before

    @property
    def is_idle(self) -> bool:
        return self._holder is None

    @contextmanager
    def turn(
        self, ticket: Ticket, abandoned: threading.Event, is_brief: bool = False, step: int | None = None
    ) -> Iterator[Callable[[], None]]:
        """Wait for a turn, and yield the function that offers it back. Both raise `AbandonedError` once that is set."""
        claim = _Claim(ticket, abandoned, is_brief, step)
        with self._claiming(claim):
            yield lambda: self._offer(claim)

    def take_steps(self, ticket: Ticket, abandoned: threading.Event, steps: Steps) -> None:
        """Return once the steps are over. They are taken in turns of their own, or along with a neighbour's."""
        claim = _Claim(ticket, abandoned, steps=steps)
        with self._claiming(claim):
            while not claim.is_over:
                with self._changed:
                    others = {other.steps: other for other in self._waiting if self._may_join(other)}
                    weights = steps.next_step(list(others))
                    self._serve({others.get(member, claim): weight for member, weight in weights.items()})
                steps.take_step(list(weights))
                with self._changed:
                    self._end_step(claim)
                if not claim.is_over:
                    self._offer(claim)

    @contextmanager
    def _claiming(self, claim: _Claim) -> Iterator[None]:
        try:
            with self._changed:
                self._catch_up(claim.ticket.tenant_id)
                self._wait(claim)
            yield
        finally:
            with self._changed:
                self._release(claim)
                self._hand_on()
            release_workers()

    def _end_step(self, holder: _Claim) -> None:
        served = self._served
        self._serve({holder: 1})
        for claim in served:
            claim.is_over = claim.steps.is_over()
            if claim is not holder and (claim.is_over or claim.abandoned.is_set()):
                self._waiting.remove(claim)
                self._changed.notify_all()

    def _offer(self, claim: _Claim) -> None:
        with self._changed:
            self.progress += 1
            self._count()
            if claim.abandoned.is_set():
                raise AbandonedError
            if self._must_stand_back(claim) or (not self._goes_first(claim) and self._is_ahead(claim)):
                self._release(claim)
                self._wait(claim)

    def _is_ahead(self, holder: _Claim) -> bool:
        waiting = [claim for claim in self._waiting if not (holder.steps and claim.ticket == holder.ticket)]
        if not waiting:
            return False
        holding_tenant = holder.ticket.tenant_id
        waiting_tenant = min((claim.ticket.tenant_id for claim in waiting), key=self._used.__getitem__)
        if waiting_tenant == holding_tenant:
            return self._clock() - self._held_since > LEAD_SECONDS
        return self._used[holding_tenant] - self._used[waiting_tenant] > LEAD_SECONDS

    def _goes_first(self, claim: _Claim) -> bool:
        if claim.seconds >= LEAD_SECONDS or self._lead(claim) > MAX_LEAD_SECONDS:
            return False
        if claim.steps:
            return claim.seconds > 0 or 2 * sum(bool(other.steps) for other in self._claims) >= len(self._claims)
        return claim.is_brief

    def _must_stand_back(self, claim: _Claim) -> bool:
        """Return whether these are samplings whose own adapter has a brief operation waiting, or an overdue one."""
        overdue_since = self._clock() - OVERDUE_LEADS * LEAD_SECONDS
        return bool(claim.steps) and any(
            other.ticket == claim.ticket and not other.steps and (other.is_brief or other.waits_since <= overdue_since)
            for other in self._waiting
        )

    def _may_join(self, claim: _Claim) -> bool:
        """Return whether a waiting claim may have a part of the next step, as it could if it held the turn."""
        if not claim.steps or claim.abandoned.is_set() or self._must_stand_back(claim):
            return False
        return self._lead(claim) <= LEAD_SECONDS or self._goes_first(claim)

    def _lead(self, claim: _Claim) -> float:
        return self._used[claim.ticket.tenant_id] - min(self._used[other.ticket.tenant_id] for other in self._claims)

    @property
    def _claims(self) -> list[_Claim]:
        return [self._holder, *self._waiting] if self._holder else self._waiting

    def _wait(self, claim: _Claim) -> None:
        """Wait until the claim holds the turn, or until its neighbours have taken its last step."""
        claim.waits_since = self._clock()
        self._waiting.append(claim)
        self._hand_on()
        if self._holder is not claim:
            release_workers()
        while self._holder is not claim and not claim.is_over:
            if claim.abandoned.is_set() and claim not in self._served:
                raise AbandonedError
            self._changed.wait(0.5)

    def _hand_on(self) -> None:
        if self._holder or not self._waiting:
            return
        claim = min((each for each in self._waiting if not self._must_stand_back(each)), key=self._place_in_line)
        self._waiting.remove(claim)
        self._holder = claim
        self._serve({claim: 1})
        self._held_since = self._clock()
        self._changed.notify_all()

    def _place_in_line(self, claim: _Claim) -> tuple[bool, bool, float]:
        goes_first = self._goes_first(claim)
        return not goes_first, not (goes_first and claim.is_brief), self._used[claim.ticket.tenant_id]

    def _release(self, claim: _Claim) -> None:
        if self._holder is claim:
            self.progress += 1
            self._count()
            self._meter.stop(self)
            self._served = {}
            self._holder = None
        elif claim in self._waiting:
            self._waiting.remove(claim)

    def _serve(self, weights: Mapping[_Claim, float]) -> None:
        self._count()
        self._served = weights
        parts: dict[Account, float] = {}
        for claim, weight in weights.items():
            accounts = claim.accounts
            parts |= {account: weight * part / sum(accounts.values()) for account, part in accounts.items()}
        self._meter.start(self, parts)

    def _count(self) -> None:
        now = self._clock()
        for claim, weight in self._served.items():
            seconds = (now - self._counted_to) * weight / sum(self._served.values())
            claim.seconds += seconds
            self._used[claim.ticket.tenant_id] += seconds
        self._counted_to = now

    def _catch_up(self, tenant_id: str) -> None:
        """Put a tenant that was idle just behind the least served of those at work, and forget any further back."""
        self._count()
        active = {claim.ticket.tenant_id for claim in self._claims}
        if not active:
            self._used.clear()
        least = min((self._used[tenant] for tenant in active), default=0)
        self._floor = max(self._floor, least - LEAD_SECONDS)
        self._used = {tenant: used for tenant, used in self._used.items() if used >= self._floor}
        self._used.setdefault(tenant_id, self._floor)
