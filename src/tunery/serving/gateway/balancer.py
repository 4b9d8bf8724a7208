"""One gateway's view of one pool: its requests in progress, and which replica should get the next."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from tunery.serving.pools.demand import Demand
from tunery.serving.pools.workload import Replica

# Not tried first for this long after it failed, by which time the reconciler has noticed.
SUSPECT_SECONDS = 5.0


class Balancer:
    def __init__(self, requests_per_replica: int) -> None:
        self.requests = 0
        self._full = requests_per_replica
        self._peak = 0
        self._sent: Counter[str] = Counter()
        self._used_at: defaultdict[str, dict[str, float]] = defaultdict(dict)  # by replica, then by adapter
        self._failed_at: dict[str, float] = {}

    @property
    def idle(self) -> bool:
        """Whether there has been no request since `take_demand`."""
        return not self._peak

    def enter(self) -> None:
        self.requests += 1
        self._peak = max(self._peak, self.requests)

    def leave(self) -> None:
        self.requests -= 1

    def take(self, replicas: Sequence[Replica], adapter_id: str | None) -> Replica:
        """The least busy of those that hold the adapter and have room, or else the least busy of all.

        Among equals the one with the fewest adapters goes first, which spreads them. Call `release` afterwards.
        """
        now = time.monotonic()

        def cost(replica: Replica) -> tuple[bool, bool, int, bool, int]:
            sent, used = self._sent[replica.id], self._used_at[replica.id]
            holds = adapter_id in used or adapter_id in replica.adapters
            suspect = now < self._failed_at.get(replica.id, -SUSPECT_SECONDS) + SUSPECT_SECONDS
            return suspect, not (holds and sent < self._full), sent, not holds, max(len(used), len(replica.adapters))

        chosen = min(replicas, key=cost)
        self._sent[chosen.id] += 1
        if adapter_id:
            self._used_at[chosen.id][adapter_id] = now
        if len(self._used_at) > len(replicas):
            self._used_at = defaultdict(dict, {replica.id: self._used_at[replica.id] for replica in replicas})
            self._failed_at = {each: at for each, at in self._failed_at.items() if each in self._used_at}
        return chosen

    def release(self, replica: Replica, failed: bool = False) -> None:
        self._sent[replica.id] -= 1
        if not self._sent[replica.id]:
            del self._sent[replica.id]
        if failed:
            self._failed_at[replica.id] = time.monotonic()

    def idle_seconds(self, replica: Replica) -> dict[str, float]:
        now = time.monotonic()
        return {adapter_id: now - at for adapter_id, at in self._used_at[replica.id].items()}

    def note_loaded(self, replica: Replica, loaded: Sequence[str]) -> None:
        used = self._used_at[replica.id]
        self._used_at[replica.id] = {adapter_id: used[adapter_id] for adapter_id in loaded if adapter_id in used}

    def take_demand(self) -> Demand:
        """The most requests at once since the last call, and where those in progress are."""
        peak, self._peak = self._peak, self.requests
        return Demand(peak, self._sent.copy())
