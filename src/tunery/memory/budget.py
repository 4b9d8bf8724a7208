"""What training and serving plans share: the available memory, a search for the most that fits, and the error."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from tunery.memory.footprints import GIB, PROCESS_BYTES, USABLE_SHARE
from tunery.schemas.base import InvalidInputError
from tunery.schemas.pool_layouts import ONE_GPU, PoolGpus


@dataclass(frozen=True)
class Capacity:
    """The memory that a workload gets."""

    bytes: int  # on each GPU, or for the whole process on a CPU
    gpus: int = 1  # those of a replica that serves
    card_bytes: int | None = None  # the GPU's full size, where the workload gets only a part of it
    pool: PoolGpus = ONE_GPU  # the GPUs of a training pool's replica

    def of_one_rank(self, device: str) -> Self:
        """Return what one of a training pool's processes gets. On a CPU, those of a node divide its memory."""
        return replace(self, bytes=self.bytes // self.pool.per_node) if device == "cpu" else self


class DoesNotFitError(InvalidInputError):
    """A workload needs more memory than it would get. The message has the figures and what to change."""


def refusal(
    what: str, parts: dict[str, int], capacity: Capacity, device: str, advice: list[str], param: str
) -> DoesNotFitError:
    """Return the error which says that `what` does not fit.

    `parts` maps each use of memory to its bytes. `advice` lists remedies, to which this adds asking for more memory.
    """
    tensors = sum(parts.values())
    needed = math.ceil(10 * (tensors + PROCESS_BYTES[device]) / USABLE_SHARE / GIB) * GIB // 10  # rounded up to 0.1 GiB
    parts = parts | {"overhead": needed - tensors}
    breakdown = ", ".join(f"{format_bytes(size)} for {name}" for name, size in parts.items())
    place = "GPU" if device == "cuda" else "machine"
    available = f"the {place} has {format_bytes(capacity.bytes)}"
    larger = f"a {place} with {format_bytes(needed)}"
    if capacity.pool.count > 1:
        place = "GPUs" if device == "cuda" else "ranks"
        available = f"each of its {capacity.pool.count} {place} has {format_bytes(capacity.bytes)}"
        larger = f"{place} with {format_bytes(needed)} each"
    if capacity.card_bytes and capacity.card_bytes > capacity.bytes + GIB:
        available = (
            f"only {format_bytes(capacity.bytes)} of the GPU's {format_bytes(capacity.card_bytes)} is free for it"
        )
    remedies = ", or ".join([*advice, f"ask the operator for {larger}"])
    problem = f"{what} needs {format_bytes(needed)} of memory, and {available}: {breakdown}"
    message = f"{problem}. {remedies[0].upper()}{remedies[1:]}."
    return DoesNotFitError(message, param)


def largest_that_fits(footprint: Callable[[int], int], room: int, limit: int) -> int:
    """Return the largest count up to `limit` whose footprint fits in `room` bytes, or 0 if none does.

    The footprint must not shrink as the count grows.
    """
    return bisect_right(range(1, limit + 1), room, key=footprint)


def format_bytes(size: float) -> str:
    """Format a number of bytes for a message, in GiB or, if it is small, in MiB."""
    return f"{size / GIB:.1f} GiB" if size >= GIB / 10 else f"{size / 2**20:.0f} MiB"
