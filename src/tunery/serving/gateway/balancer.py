"""Chooses which replica of a pool gets the next request, from what this gateway has in progress."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from tunery.serving.pools.demand import Demand
from tunery.serving.pools.replicas import Replica

# A replica is the last choice for this long after it fails. By then the pool's reconciler has noticed the failure.
AVOID_FAILED_SECONDS = 5.0


class Balancer:
    """One gateway's load on one pool. A request counts from `enter` to `leave`, even while it waits for a replica."""

    def __init__(self, requests_per_replica: int) -> None:
        self.requests = 0
        self._requests_per_replica = requests_per_replica
        self._peak = 0
        self._by_tenant: Counter[str] = Counter()
        self._in_flight: Counter[str] = Counter()  # by replica
        self._last_used: defaultdict[str, dict[str, float]] = defaultdict(dict)  # by replica, then by adapter
        self._failed_at: dict[str, float] = {}

    @property
    def idle(self) -> bool:
        """Whether there has been no request since `take_demand`."""
        return not self._peak

    def has_place(self, tenant_id: str, places: int) -> bool:
        """Return whether the pool takes another request. Once full, it takes only a tenant that has under its share."""
        tenants = len(self._by_tenant) + (tenant_id not in self._by_tenant)
        return self.requests < places or self._by_tenant[tenant_id] < places // tenants

    def enter(self, tenant_id: str) -> None:
        self.requests += 1
        self._by_tenant[tenant_id] += 1
        self._peak = max(self._peak, self.requests)

    def leave(self, tenant_id: str) -> None:
        self.requests -= 1
        self._by_tenant[tenant_id] -= 1
        if not self._by_tenant[tenant_id]:
            del self._by_tenant[tenant_id]

    def take(self, replicas: Sequence[Replica], adapter_id: str | None) -> Replica:
        """Choose a replica for a request. Call `release` when the request is over.

        The choice is the least busy replica that has the adapter loaded and has room, or else the least busy of all.
        Among equals, the one with the fewest adapters wins, which spreads adapters out.
        """
        now = time.monotonic()

        def cost(replica: Replica) -> tuple[bool, bool, int, bool, int]:
            in_flight = self._in_flight[replica.id]
            adapters = self._last_used[replica.id]
            has_adapter = adapter_id in adapters or adapter_id in replica.adapters
            failed_lately = now < self._failed_at.get(replica.id, -AVOID_FAILED_SECONDS) + AVOID_FAILED_SECONDS
            return (
                failed_lately,
                not (has_adapter and in_flight < self._requests_per_replica),
                in_flight,
                not has_adapter,
                max(len(adapters), len(replica.adapters)),
            )

        chosen = min(replicas, key=cost)
        self._in_flight[chosen.id] += 1
        if adapter_id:
            self._last_used[chosen.id][adapter_id] = now
        if len(self._last_used) > len(replicas):  # forget replicas that have gone
            self._last_used = defaultdict(dict, {replica.id: self._last_used[replica.id] for replica in replicas})
            self._failed_at = {key: at for key, at in self._failed_at.items() if key in self._last_used}
        return chosen

    def release(self, replica: Replica, failed: bool = False) -> None:
        self._in_flight[replica.id] -= 1
        if not self._in_flight[replica.id]:
            del self._in_flight[replica.id]
        if failed:
            self._failed_at[replica.id] = time.monotonic()

    def idle_seconds(self, replica: Replica) -> dict[str, float]:
        """Return how long ago this gateway last used each adapter on the replica."""
        now = time.monotonic()
        return {adapter_id: now - at for adapter_id, at in self._last_used[replica.id].items()}

    def note_loaded(self, replica: Replica, loaded: Sequence[str]) -> None:
        """Forget the adapters that the replica no longer has loaded."""
        used = self._last_used[replica.id]
        self._last_used[replica.id] = {adapter_id: used[adapter_id] for adapter_id in loaded if adapter_id in used}

    def take_demand(self) -> Demand:
        """Return the peak of concurrent requests since the last call, and each replica's requests in progress."""
        peak = self._peak
        self._peak = self.requests
        return Demand(peak, self._in_flight.copy())
