"""Decides how many replicas a pool should have. A pool grows within seconds, and shrinks only after a long lull."""

from dataclasses import dataclass

# A replica takes minutes to start, so the requests of a burst shorter than this just wait their turn.
RISE_SECONDS = 3.0


@dataclass(frozen=True)
class Scale:
    """A pool's target size, and what the autoscaler remembers between steps. It is stored in `PoolRow.scale`."""

    size: int = 0
    short_since: float | None = None  # since when more replicas than `size` have been needed
    spare_since: float | None = None  # since when fewer have been needed
    peak: int = 0  # the most replicas needed since `spare_since`


def next_scale(scale: Scale, needed: int, least: int, most: int, now: float, idle_seconds: float) -> Scale:
    """Return the pool's next scale, between `least` and `most` replicas, given how many are `needed` right now.

    An empty pool gets its first replica at once. After `idle_seconds` with replicas to spare, a pool shrinks to the
    most that it needed in that time.
    """
    needed, size, peak = (min(most, max(least, count)) for count in (needed, scale.size, scale.peak))
    peak = max(needed, peak)
    if needed > size:
        since = now if scale.short_since is None else scale.short_since
        return Scale(needed) if now - since >= RISE_SECONDS else Scale(max(size, 1), short_since=since)
    if needed < size and peak < size:
        since = now if scale.spare_since is None else scale.spare_since
        return Scale(peak) if now - since >= idle_seconds else Scale(size, spare_since=since, peak=peak)
    return Scale(size)


def restart_delay(failures: int) -> float:
    """Return the seconds to wait before replacing a crashed replica: none at first, then exponential back-off."""
    return 0.0 if failures <= 1 else min(60.0, 2.0 ** min(failures - 1, 6))
