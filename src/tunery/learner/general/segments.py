"""Runs a recurrent layer over a prefix tree, so that each branch starts from the state in which its parent ended.

A segment is a stretch of the tree with no fork in it. Segments that are equally many forks deep and of about the same
length are run as one batch.

Tensor names end in their axes: L tokens, R segments in a batch, T tokens in a segment, I inputs, O outputs.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.utils.checkpoint import checkpoint

from tunery.learner.network import Recurrence, State

_ROOT = -1  # the parent of a sequence's first token


@dataclass(frozen=True)
class _Batch:
    parents: list[int]  # for each segment, the index of the token before its first
    ends: list[int]  # for each segment, the index of its last token
    indices_RT: torch.Tensor  # a short segment repeats its last token
    lengths_R: torch.Tensor


class Segments:
    """The segments of a tree. `paths` has the indices of each sequence's tokens, which are numbered depth first."""

    def __init__(self, paths: Sequence[Sequence[int]], device: torch.device) -> None:
        parents = {child: parent for path in paths for parent, child in itertools.pairwise([_ROOT, *path])}
        forks = {parent for child, parent in parents.items() if parent != child - 1}
        self._sequence_ends = [path[-1] for path in paths]
        depths = {_ROOT: 0}
        batches = defaultdict[tuple[int, int], list[range]](list)
        for previous_end, end in itertools.pairwise(sorted({_ROOT, *forks, *self._sequence_ends})):
            segment = range(previous_end + 1, end + 1)
            depths[end] = depths[parents[segment.start]] + 1
            batches[depths[end], len(segment).bit_length()].append(segment)  # so padding at most doubles a batch

        self._batches = []
        places = [0] * len(parents)  # where each token's output is, once the padded batches are laid end to end
        offset = 0
        for _, segments in sorted(batches.items()):
            width = max(map(len, segments))
            for segment in segments:
                places[segment.start : segment.stop] = range(offset, offset + len(segment))
                offset += width
            starts_R, lengths_R = torch.tensor([(each.start, len(each)) for each in segments], device=device).T
            indices_RT = starts_R[:, None] + torch.arange(width, device=device).minimum(lengths_R[:, None] - 1)
            ends = [each[-1] for each in segments]
            self._batches.append(_Batch([parents[each.start] for each in segments], ends, indices_RT, lengths_R))
        self._places_L = torch.tensor(places, device=device)

    def outputs(self, layer: Recurrence, inputs_LI: torch.Tensor) -> torch.Tensor:
        """Return each token's output. The states are large, so the backward pass computes them again."""
        outputs_LO: torch.Tensor = checkpoint(
            lambda inputs: self._run(layer, inputs)[0], inputs_LI, use_reentrant=False, preserve_rng_state=False
        )
        return outputs_LO

    def outputs_and_states(self, layer: Recurrence, inputs_LI: torch.Tensor) -> tuple[torch.Tensor, State]:
        """Return each token's output, and the state after each sequence."""
        outputs_LO, states = self._run(layer, inputs_LI)
        return outputs_LO, _joined([states[end] for end in self._sequence_ends])

    def _run(self, layer: Recurrence, inputs_LI: torch.Tensor) -> tuple[torch.Tensor, dict[int, State]]:
        states = {_ROOT: layer.empty_state(1)}  # by the index of the token that each follows
        outputs = []
        for batch in self._batches:
            before = _joined([states[parent] for parent in batch.parents])
            outputs_RTO, after = layer.advance(before, inputs_LI[batch.indices_RT], batch.lengths_R)
            states.update(zip(batch.ends, zip(*(part.split(1) for part in after), strict=True), strict=True))
            outputs.append(outputs_RTO.flatten(0, 1))
        return torch.cat(outputs)[self._places_L], states


def _joined(states: Sequence[State]) -> State:
    return tuple(torch.cat(parts) for parts in zip(*states, strict=True))
