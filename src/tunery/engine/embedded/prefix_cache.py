"""Keeps the KV caches of recent prompts, so that a prompt with the same beginning skips that part of its prefill."""

from collections.abc import Hashable
from dataclasses import dataclass

from tunery.engine.embedded.batch import KVCache

MAX_PROMPTS = 64
MIN_TOKENS = 16


@dataclass(frozen=True, eq=False)
class _Entry:
    owner: Hashable
    prompt: list[int]
    cache: KVCache


class PrefixCache:
    """An LRU cache of prompts. An owner is one adapter together with one cache salt.

    Owners share nothing. Keys and values would be wrong for another adapter, and the speed of an answer would tell one
    tenant what another had asked.
    """

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._entries: list[_Entry] = []  # the least recently used first

    def restore(self, owner: Hashable, prompt: list[int]) -> KVCache | None:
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

    def store(self, owner: Hashable, prompt: list[int], cache: KVCache) -> None:
        if not MIN_TOKENS <= len(prompt) <= self._max_tokens:
            return
        # Drop the owner's prompts that this one extends, such as the earlier turns of the same conversation.
        kept = [entry for entry in self._entries if entry.owner != owner or entry.prompt != prompt[: len(entry.prompt)]]
        while len(kept) >= MAX_PROMPTS or len(prompt) + sum(len(entry.prompt) for entry in kept) > self._max_tokens:
            del kept[0]
        self._entries = [*kept, _Entry(owner, prompt, cache.copy_prefix(len(prompt)))]


def _common_prefix_length(first: list[int], second: list[int]) -> int:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))
