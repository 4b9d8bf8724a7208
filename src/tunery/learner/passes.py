"""Splits a step's sequences into passes (micro-batches), each of which goes through the network at once."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from tunery.memory.footprints import MAX_ANSWER_TOKENS_IN_A_LONG_PASS
from tunery.schemas.estimates import shared_length

Tokens = Sequence[int]


def split_into_passes(
    groups: Iterable[Sequence[Tokens]], target_tokens: int, shares_prefixes: bool = True, max_tokens: int | None = None
) -> Iterator[list[int]]:
    """Yield the indices of the sequences in each pass of about `target_tokens`. Indices run through all the groups.

    With `shares_prefixes`, the tokens with which several sequences begin count once, as they do in a `PrefixTree`.
    Without it, each sequence counts as much as the longest in its pass, to which it is padded.

    A group holds sequences that begin alike, such as the answers to one prompt, and is split only if it must be. A long
    prompt's pass may exceed the target, or the prompt would be computed again for each answer. Such a pass has room for
    half the prompt's length in answers, up to a fixed limit, and is never stretched past `max_tokens`.
    """
    if not shares_prefixes:
        yield from _padded_passes([len(tokens) for group in groups for tokens in group], target_tokens)
        return

    def new_tokens(previous: Tokens, tokens: Tokens) -> int:
        return len(tokens) - shared_length([previous, tokens])

    indices: list[int] = []  # of the pass that is being filled
    size = first_index = 0
    previous: Tokens = []
    for group in groups:
        ordered = sorted(enumerate(group, first_index), key=lambda pair: tuple(pair[1]))
        first_index += len(group)
        sequences = [tokens for _, tokens in ordered]
        costs = list(map(new_tokens, [previous, *sequences], sequences))
        prefix = max((len(tokens) - cost for tokens, cost in zip(sequences[1:], costs[1:], strict=True)), default=0)
        stretched = prefix + min(prefix // 2, MAX_ANSWER_TOKENS_IN_A_LONG_PASS)
        limit = max(target_tokens, min(stretched, max_tokens or stretched))
        for place, ((index, tokens), cost) in enumerate(zip(ordered, costs, strict=True)):
            # A group's first sequence joins the current pass only if the whole group fits there.
            full = size + cost > limit if place else size + sum(costs) > target_tokens
            if indices and full:
                yield indices
                indices = []
                size = 0
                cost = len(tokens)
            indices.append(index)
            size += cost
            previous = tokens
    if indices:
        yield indices


def tokens_in_pass(sequences: Sequence[Tokens], shares_prefixes: bool = True) -> int:
    """Return how many tokens a pass over these sequences computes."""
    if not shares_prefixes:
        return len(sequences) * max(map(len, sequences))
    ordered = sorted(map(list, sequences))
    return sum(len(tokens) - shared_length([previous, tokens]) for previous, tokens in pairwise([[], *ordered]))


def _padded_passes(lengths: Sequence[int], target_tokens: int) -> Iterator[list[int]]:
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(lengths):
        count = max(1, target_tokens // lengths[longest_first[start]])
        yield longest_first[start : start + count]
        start += count
