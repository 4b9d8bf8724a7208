"""Keeps recent prompts' keys and values, so that a prompt which starts the same way need not be read again."""

from collections.abc import Hashable
from dataclasses import dataclass

from tunery.engine.embedded.batch import Context

MAX_PROMPTS = 64
MIN_TOKENS = 16


@dataclass(frozen=True, eq=False)
class _Entry:
    owner: Hashable
    prompt: list[int]
    context: Context


class PrefixCache:
    """Nothing is shared between owners: the keys would be wrong for another adapter, and the speed of an
    answer would tell one tenant what another had asked."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._entries: list[_Entry] = []  # the least recently used first

    def restore(self, owner: Hashable, prompt: list[int]) -> Context | None:
        """As much of the prompt as is known, short of the last token, whose logits are still needed."""
        matches = [(_shared(entry.prompt, prompt), entry) for entry in self._entries if entry.owner == owner]
        length, entry = max(matches, key=lambda match: match[0], default=(0, None))
        if not entry or length < MIN_TOKENS:
            return None
        self._entries.remove(entry)
        self._entries.append(entry)
        return entry.context.start_of(min(length, len(prompt) - 1))

    def store(self, owner: Hashable, prompt: list[int], context: Context) -> None:
        if not MIN_TOKENS <= len(prompt) <= self._max_tokens:
            return
        # A conversation's next turn replaces its last.
        kept = [e for e in self._entries if e.owner != owner or e.prompt != prompt[: len(e.prompt)]]
        while len(kept) >= MAX_PROMPTS or len(prompt) + sum(len(entry.prompt) for entry in kept) > self._max_tokens:
            del kept[0]
        self._entries = [*kept, _Entry(owner, prompt, context.start_of(len(prompt)))]


def _shared(first: list[int], second: list[int]) -> int:
    return next(
        (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )
