"""Keeps the KV caches of recent prompts, so that a prompt with the same beginning skips that part of its prefill."""

from collections import Counter
from dataclasses import dataclass

from tunery.engine.embedded.batch import KVCache

MAX_PROMPTS = 64
MIN_TOKENS = 16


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

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._entries: list[_Entry] = []  # the least recently used first

    def restore(self, owner: CacheOwner, prompt: list[int]) -> KVCache | None:
        """Return a copy of the KV cache for the prompt's longest cached prefix, or None if there is no useful one.

        The prompt's last token is always left out, because its logits must still be computed.
        """
        matches = [
            (_common_prefix_length(entry.prompt, prompt), entry) for entry in self._entries if entry.owner == owner
        ]
        length, entry = max(matches, key=lambda match: match[0], default=(0, None))
        if not entry or length < MIN_TOKENS:
            return None
        self._entries.remove(entry)
        self._entries.append(entry)
        return entry.cache.copy_prefix(min(length, len(prompt) - 1))

    def store(self, owner: CacheOwner, prompt: list[int], cache: KVCache) -> None:
        if not MIN_TOKENS <= len(prompt) <= self._max_tokens:
            return
        # Drop the owner's prompts that this one extends, such as the earlier turns of the same conversation.
        self._entries = [old for old in self._entries if old.owner != owner or old.prompt != prompt[: len(old.prompt)]]
        entry = _Entry(owner, prompt, cache)
        self._entries.append(entry)
        self.shrink_to(self._max_tokens)
        if entry in self._entries:  # it is copied last, so that the evicted prompts' memory is free by then
            self._entries[-1] = _Entry(owner, prompt, cache.copy_prefix(len(prompt)))

    def shrink_to(self, tokens: int) -> None:
        """Evict prompts until no more than `tokens` are cached."""
        while True:
            prompts = Counter(entry.owner.tenant for entry in self._entries)
            held: Counter[str] = Counter()
            for entry in self._entries:
                held[entry.owner.tenant] += len(entry.prompt)
            if held.total() <= tokens and prompts.total() <= MAX_PROMPTS:
                return
            ((tenant, _),) = (held if held.total() > tokens else prompts).most_common(1)
            self._entries.remove(next(entry for entry in self._entries if entry.owner.tenant == tenant))


def _common_prefix_length(first: list[int], second: list[int]) -> int:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))
