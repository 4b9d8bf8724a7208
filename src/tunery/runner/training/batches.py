"""Which rows a step takes. It follows from the seed and the step alone, so a resumed job needs no state."""

import math
import random
from array import array
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

from tunery.schemas.tasks import MAX_TASKS


def batch_indices(rows: int, batch_size: int, seed: int, step: int) -> list[int]:
    """The rows of a step, counted from 1."""
    return [row_at(rows, seed, place) for place in range((step - 1) * batch_size, step * batch_size)]


def row_at(rows: int, seed: int, place: int) -> int:
    """Epochs follow on from each other, so no batch is ever short."""
    return _epoch_order(rows, seed, place // rows)[place % rows]


def interleave(weights: Sequence[float], batch_size: int, step: int) -> list[tuple[int, int]]:
    """For each prompt of a step: its task, and how many prompts that task has had before.

    A task's prompts fall due at even intervals, set by its weight, and are taken in the order in which they do.
    """
    shares, first = [Fraction(weight) for weight in weights], (step - 1) * batch_size
    a_little_before = max(0, first - len(shares)) / sum(shares)
    had = [math.ceil(a_little_before * share - Fraction(1, 2)) for share in shares]
    taken = []
    for _ in range(sum(had), first + batch_size):
        task = min(range(len(shares)), key=lambda each: (had[each] + Fraction(1, 2)) / shares[each])
        taken.append((task, had[task]))
        had[task] += 1
    return taken[-batch_size:]


@lru_cache(maxsize=2 * MAX_TASKS)
def _epoch_order(rows: int, seed: int, epoch: int) -> Sequence[int]:
    return array("i", random.Random(f"{seed}/epoch/{epoch}").sample(range(rows), rows))
