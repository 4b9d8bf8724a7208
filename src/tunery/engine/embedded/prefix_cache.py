"""Keeps the KV caches of recent prompts, so that a prompt with the same beginning skips that part of its prefill.

A model with recurrent layers can continue a prompt only from a snapshot of their state, and a snapshot is large. So a
prompt keeps two: one where it parts from the cached prompts, as after a shared system prompt, and one near its end.
"""

from collections import Counter
from dataclasses import dataclass, replace

from tunery.engine.embedded.kv_cache import KVCache

MAX_PROMPTS = 64
MIN_TOKENS = 16
MAX_SNAPSHOTS = 2
# The last snapshot is this far from a prompt's end, since a template may write the end differently in the next turn.
UNSETTLED_TOKENS = 8


@dataclass(frozen=True)
class CacheOwner:
    """Those who may reuse a cached prompt: one tenant's requests with the same cache salt and the same adapter."""

    tenant: str
    salt: str
    adapter_serial: int


@dataclass(frozen=True, eq=False)
class _Entry:
    owner: CacheOwner
    prompt: list[int]
    cache: KVCache


class PrefixCache:
    """A cache of prompts. When it is full, the tenant with the most in it loses its least recently used prompt.

    Owners share nothing. Keys and values would be wrong for another adapter, and the speed of an answer would tell one
    tenant what another had asked.
    """

    def __init__(self, max_tokens: int, state_tokens: int = 0) -> None:
        self._max_tokens = max_tokens
        self._state_tokens = state_tokens  # what a snapshot counts as; 0 if the model has no recurrent layers
        self._entries: list[_Entry] = []  # the least recently used first

    def restore(self, owner: CacheOwner, prompt: list[int]) -> KVCache | None:
        """Return a copy of the KV cache for the prompt's longest cached prefix, or None if there is no useful one.

        The prompt's last token is always left out, because its logits must still be computed.
        """
        length, entry = self._best_match(owner, prompt)
        if not entry or length < MIN_TOKENS:
            return None
        self._entries.remove(entry)
        self._entries.append(entry)
        return entry.cache.copy_prefix(min(length, len(prompt) - 1))

    def snapshot_lengths(self, owner: CacheOwner, prompt: list[int]) -> list[int]:
        """Return the lengths at which the prompt's recurrent state should be kept for `store`."""
        if not self._state_tokens:
            return []
        restored, _ = self._best_match(owner, prompt)
        common = (_common_prefix_length(entry.prompt, prompt) for entry in self._entries if entry.owner == owner)
        shared = max(common, default=0)
        near_end = len(prompt) - UNSETTLED_TOKENS
        parting = shared if restored + MIN_TOKENS <= shared < near_end else restored
        return sorted(length for length in {parting, near_end} if length >= max(restored, MIN_TOKENS))

    def store(self, owner: CacheOwner, prompt: list[int], cache: KVCache) -> None:
        entry = _Entry(owner, prompt, cache)
        is_usable = cache.snapshots if self._state_tokens else len(prompt) >= MIN_TOKENS
        if not is_usable or self._size(entry) > self._max_tokens:
            return
        # Drop the owner's prompts that this one extends, such as the earlier turns of the same conversation.
        self._entries = [old for old in self._entries if old.owner != owner or old.prompt != prompt[: len(old.prompt)]]
        self._entries.append(entry)
        self.shrink_to(self._max_tokens)
        if entry in self._entries:  # it is copied last, so that the evicted prompts' memory is free by then
            copy = cache.copy_prefix(max(cache.snapshots, default=len(prompt)))
            self._entries[-1] = _Entry(owner, prompt, replace(copy, snapshots=cache.snapshots))

    def shrink_to(self, tokens: int) -> None:
        """Evict prompts until no more than `tokens` are cached."""
        while True:
            prompts = Counter(entry.owner.tenant for entry in self._entries)
            held: Counter[str] = Counter()
            for entry in self._entries:
                held[entry.owner.tenant] += self._size(entry)
            if held.total() <= tokens and prompts.total() <= MAX_PROMPTS:
                return
            ((tenant, _),) = (held if held.total() > tokens else prompts).most_common(1)
            self._entries.remove(next(entry for entry in self._entries if entry.owner.tenant == tenant))

    def _size(self, entry: _Entry) -> int:
        return len(entry.prompt) + len(entry.cache.snapshots) * self._state_tokens

    def _best_match(self, owner: CacheOwner, prompt: list[int]) -> tuple[int, _Entry | None]:
        """Return the most tokens of the prompt that one entry can supply, and that entry."""
        matches: list[tuple[int, _Entry | None]] = [(0, None)]
        for entry in self._entries:
            if entry.owner == owner:
                common = _common_prefix_length(entry.prompt, prompt)
                if self._state_tokens:
                    usable = min(common, len(prompt) - 1)
                    matches += [(length, entry) for length in entry.cache.snapshots if length <= usable]
                else:
                    matches.append((common, entry))
        return max(matches, key=lambda match: match[0])


def _common_prefix_length(first: list[int], second: list[int]) -> int:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))
