"""How many replicas a pool should have. It grows within seconds, and shrinks only after a long lull."""

from dataclasses import dataclass

# A replica takes minutes to start, so a shorter burst than this is left to the queue.
RISE_SECONDS = 3.0


@dataclass(frozen=True)
class Scale:
    size: int = 0
    short_since: float | None = None
    spare_since: float | None = None
    peak: int = 0  # the most that was needed since `spare_since`


def next_scale(scale: Scale, needed: int, least: int, most: int, now: float, idle_seconds: float) -> Scale:
    needed, size, peak = (min(most, max(least, count)) for count in (needed, scale.size, max(needed, scale.peak)))
    if needed > size:
        since = now if scale.short_since is None else scale.short_since
        return Scale(needed) if now - since >= RISE_SECONDS else Scale(max(size, 1), short_since=since)
    if needed < size and peak < size:
        since = now if scale.spare_since is None else scale.spare_since
        return Scale(peak) if now - since >= idle_seconds else Scale(size, spare_since=since, peak=peak)
    return Scale(size)


def restart_delay(failures: int) -> float:
    """The first failure is answered at once; an engine that keeps failing is not restarted in a tight loop."""
    return 0.0 if failures <= 1 else min(60.0, 2.0 ** min(failures - 1, 6))
