"""Chooses the vLLM server for each answer: one that has the prompt in its prefix cache, unless it is much busier.

So a prompt's answers stay together, and an episode's next turn goes where its last one went.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from tunery.engine.replica.vllm_turns import BLOCK_TOKENS

# For the sake of its cache, a server may run this many more sequences than the least busy one, and a quarter more.
SLACK_SEQUENCES = 8
MAX_REMEMBERED_BLOCKS = 2**15  # for each server and version: a million tokens, which few KV caches hold


def prefix_hashes(token_ids: Sequence[int]) -> list[int]:
    """Return a hash for each prefix of a prompt that fills whole blocks of the KV cache."""
    blocks = zip(*[iter(token_ids)] * BLOCK_TOKENS, strict=False)
    return list(accumulate(map(hash, blocks), lambda before, block: hash((before, block))))


class Router:
    """Remembers which prefixes each server was sent for one version of an adapter. Versions share no cache."""

    def __init__(self, servers: int) -> None:
        self._sent: list[set[int]] = [set() for _ in range(servers)]

    def choose(self, prefixes: list[int], loads: list[int], capacity: int) -> int:
        """Return the number of a prompt's server. `loads` has the sequences that each runs, out of `capacity`."""
        least = min(loads)
        too_busy = max(least + 1, min(capacity, least * 5 // 4 + SLACK_SEQUENCES))
        candidates = [number for number, load in enumerate(loads) if load < too_busy]
        chosen = max(candidates, key=lambda number: (self._cached_blocks(number, prefixes), -loads[number]))
        if len(self._sent[chosen]) > MAX_REMEMBERED_BLOCKS:
            self._sent[chosen].clear()
        self._sent[chosen].update(prefixes)
        return chosen

    def _cached_blocks(self, number: int, prefixes: list[int]) -> int:
        return bisect_left(prefixes, True, key=lambda prefix: prefix not in self._sent[number])
