"""Chooses each step's rows. The choice follows from the seed and the step alone, so a resumed job needs no state."""

import math
import random
from array import array
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

from tunery.schemas.tasks import MAX_TASKS


def batch_indices(row_count: int, batch_size: int, seed: int, step: int) -> list[int]:
    """Return the indices of a step's rows in a file of `row_count` rows. Steps are counted from 1."""
    return [row_at(row_count, seed, position) for position in range((step - 1) * batch_size, step * batch_size)]


def row_at(row_count: int, seed: int, position: int) -> int:
    """Return the index of the row at `position` in an endless run of shuffled epochs, so no batch is ever short."""
    return _epoch_order(row_count, seed, position // row_count)[position % row_count]


def interleave(weights: Sequence[float], batch_size: int, step: int) -> list[tuple[int, int]]:
    """Return, for each prompt of a step, its task's index and how many prompts that task has had before.

    A task's prompt number n falls due at the time (n + 1/2) / weight. Prompts are taken in the order of those times.
    """
    shares = list(map(Fraction, weights))
    first = (step - 1) * batch_size
    # Skip to a time a little before this step's first prompt, and take prompts one by one from there.
    start_time = max(0, first - len(shares)) / sum(shares)
    counts = [math.ceil(start_time * share - Fraction(1, 2)) for share in shares]
    taken = []
    for _ in range(sum(counts), first + batch_size):
        task = min(range(len(shares)), key=lambda index: (counts[index] + Fraction(1, 2)) / shares[index])
        taken.append((task, counts[task]))
        counts[task] += 1
    return taken[-batch_size:]


@lru_cache(maxsize=2 * MAX_TASKS)
def _epoch_order(row_count: int, seed: int, epoch: int) -> Sequence[int]:
    return array("i", random.Random(f"{seed}/epoch/{epoch}").sample(range(row_count), row_count))
