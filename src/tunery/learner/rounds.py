"""Divides an operation's sequences into passes, so that the ranks of a learner have about equally much to do.

The ranks each take one pass and then wait for each other, which is a round. A round lasts as long as its longest pass.
"""

from bisect import bisect_left
from collections.abc import Sequence

from tunery.learner.passes import split_into_passes, tokens_in_pass
from tunery.schemas.estimates import shared_length
from tunery.schemas.models import HardwareProfile

# To occupy idle ranks, a pass is cut down by at most this factor. A shorter one would take hardly less time.
MAX_SPREAD = 8


def passes_for_ranks(
    sequences: Sequence[list[int]], hardware: HardwareProfile, shares_prefixes: bool, ranks: int
) -> list[list[int]]:
    """Return the indices of the sequences in each pass. Each run of `ranks` passes is a round."""

    def split(groups: list[list[int]], target_tokens: int) -> list[list[int]]:
        ordered = [index for group in groups for index in group]
        grouped = ([sequences[index] for index in group] for group in groups)
        passes = split_into_passes(grouped, target_tokens, shares_prefixes, hardware.largest_pass)
        return [[ordered[place] for place in places] for places in passes]

    passes = split(_group_by_prefix(sequences), hardware.training_tokens)
    if ranks == 1:
        return passes
    passes.sort(key=lambda indices: -tokens_in_pass([sequences[index] for index in indices], shares_prefixes))
    # The last round may be short of passes, or uneven. Its data are divided anew, into the shortest passes that fit it.
    last_round = (len(passes) - 1) // ranks * ranks
    rest = [index for indices in passes[last_round:] for index in indices]
    groups = [[rest[place] for place in group] for group in _group_by_prefix([sequences[index] for index in rest])]
    targets = range(max(1, hardware.training_tokens // MAX_SPREAD), hardware.training_tokens)
    shortest = bisect_left(targets, True, key=lambda target: len(split(groups, target)) <= ranks)
    return passes if shortest == len(targets) else passes[:last_round] + split(groups, targets[shortest])


def _group_by_prefix(sequences: Sequence[list[int]]) -> list[list[int]]:
    """Group the indices of sequences whose first halves are the same, as those of the answers to a long prompt are."""
    groups: list[list[int]] = []
    previous: list[int] = []
    for index, sequence in sorted(enumerate(sequences), key=lambda pair: pair[1]):
        if 2 * shared_length([previous, sequence]) < len(sequence):
            groups.append([])
        groups[-1].append(index)
        previous = sequence
    return groups
