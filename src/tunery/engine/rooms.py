"""Divides what an engine has little of, such as sequences or KV cache, among tenants, and says whose turn it is."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(eq=False)
class Room:
    """A `capacity` that any tenant may fill, and a `reserve` beyond it for the tenants that hold little.

    However much one tenant has taken, a newcomer that needs no more than the reserve can therefore start at once.
    """

    capacity: int
    reserve: int
    held: Counter[str] = field(default_factory=Counter)  # by tenant

    def add(self, tenant: str, amount: int) -> None:
        """Record that the tenant holds `amount` more, or less if it is negative."""
        self.held[tenant] += amount
        if not self.held[tenant]:
            del self.held[tenant]

    def fits(self, tenant: str, more: int = 0) -> bool:
        """Return whether the tenant may hold `more` than it does. An empty room takes any amount."""
        if not self.held or self.fits_in_reserve(tenant, more):
            return True
        in_reserve = min(self._small_holdings(tenant, more), self.reserve)
        return self.held.total() + more - in_reserve <= self.capacity

    def fits_in_reserve(self, tenant: str, more: int) -> bool:
        """Return whether the tenant may hold `more` without taking any of the capacity."""
        return self.held[tenant] + more <= self.reserve and self._small_holdings(tenant, more) <= self.reserve

    def _small_holdings(self, tenant: str, more: int) -> int:
        holdings = {**self.held, tenant: self.held[tenant] + more}
        return sum(amount for amount in holdings.values() if amount <= self.reserve)


Need = Mapping[Room, int]


def whose_turn(needs: Mapping[str, Need]) -> str | None:
    """Return the tenant whose next piece of work should start now, given what each one's needs, or None if none can.

    The tenant with the smallest share of any room goes first, and the order of `needs` breaks ties. Only what is held
    at present counts, so idle time earns nothing. A tenant that lacks room is not passed in that room by one that would
    then hold more than it does, except through the reserve.
    """
    awaited: dict[Room, int] = {}  # the least that is held by a tenant that waits for the room
    for tenant in sorted(needs, key=lambda name: max(room.held[name] / room.capacity for room in needs[name])):
        need = needs[tenant]
        lacking = [room for room, more in need.items() if not room.fits(tenant, more)]
        would_pass = any(
            room.held[tenant] + more > awaited[room] and not room.fits_in_reserve(tenant, more)
            for room, more in need.items()
            if room in awaited
        )
        if not (lacking or would_pass):
            return tenant
        for room in lacking:
            awaited[room] = min(room.held[tenant], awaited.get(room, room.held[tenant]))
    return None
