"""Lays sequences out as a tree, so that the tokens with which several of them begin are read once.

Tensor names end in their axes: L tokens, H query heads, K key heads, D head size.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch.nn.functional import scaled_dot_product_attention

from tunery.learner.fused import Fused
from tunery.memory.footprints import MAX_ANSWER_TOKENS_IN_A_LONG_PASS
from tunery.schemas.estimates import shared_length

Tokens = Sequence[int]


class Tree:
    """`places` says, for each sequence, where each of its tokens is."""

    def __init__(self, network: Fused, sequences: Sequence[Tokens]) -> None:
        ids, positions, ends, path = list[int](), list[int](), dict[int, int](), list[int]()
        self.places: list[list[int]] = [[] for _ in sequences]
        before: Tokens = []
        longest = max(sequences, key=len)
        for row, tokens in sorted(
            enumerate(sequences), key=lambda each: (-shared_length([longest, each[1]]), *each[1])
        ):
            shared = shared_length([before, tokens])
            ends |= dict.fromkeys(path[shared:], len(ids))
            self.places[row] = path = path[:shared] + list(range(len(ids), len(ids) + len(tokens) - shared))
            ids += tokens[shared:]
            positions += range(shared, len(tokens))
            before = tokens
        self.ids_L, self.positions_L = network.tensor(ids), network.tensor(positions)
        # The longest is laid down first, and needs no mask. Any later token sees those whose subtree it is in.
        self._trunk = next((at for at, position in enumerate(positions) if position != at), len(ids))
        index_L = torch.arange(len(ids), device=self.ids_L.device)
        later = index_L[self._trunk :, None]
        hidden = (index_L > later) | (network.tensor([ends.get(at, len(ids)) for at in range(len(ids))]) <= later)
        mask = network.head_VM.new_zeros(len(later), network.heads // network.key_heads, aligned(len(ids)))
        self._mask = mask[..., : len(ids)].masked_fill_(hidden[:, None], -torch.inf).flatten(0, 1)

    def attend(
        self, _: int, queries_LHD: torch.Tensor, keys_LKD: torch.Tensor, values_LKD: torch.Tensor
    ) -> torch.Tensor:
        # The values are a view, which would keep their whole projection until the way back.
        trunk, keys, values = self._trunk, keys_LKD.transpose(0, 1)[None], values_LKD.transpose(0, 1).contiguous()[None]
        first, later = queries_LHD.split([trunk, len(queries_LHD) - trunk])
        read_LHD = _causal(first.transpose(0, 1)[None], keys[:, :, :trunk], values[:, :, :trunk])[0].transpose(0, 1)
        if not len(later):
            return read_LHD
        # The heads that share a key are passed as more queries, since CUDA's kernels for masks do not group heads.
        folded = later.unflatten(1, (keys.shape[1], -1)).transpose(0, 1).flatten(1, 2)
        read = scaled_dot_product_attention(folded[None], keys, values, self._mask)[0]
        return torch.cat([read_LHD, read.unflatten(1, (len(later), -1)).transpose(0, 1).flatten(1, 2)])


def aligned(width: int) -> int:
    """Round a mask's width up. CUDA's attention copies a mask whose rows are not aligned, in every layer."""
    return -(-width // 16) * 16


def _causal(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """On CUDA only flash attention groups heads, and it needs 16 bits and Ampere. Without it, every score is held."""
    if queries.is_cuda and (queries.dtype == torch.float32 or torch.cuda.get_device_capability()[0] < 8):
        keys, values = (each.repeat_interleave(queries.shape[1] // each.shape[1], 1) for each in (keys, values))
    return scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)


def passes(
    groups: Iterable[Sequence[Tokens]], most: int, shares: bool = True, largest: int | None = None
) -> Iterator[list[int]]:
    """Divides sequences, numbered through all the groups, into passes of about `most` tokens.

    A group is split only if it must be. A long prompt's pass may go beyond `most`, or the prompt would be read anew for
    each answer: by half the prompt, within a fixed bound, and never past `largest`.
    Without `shares`, each sequence counts in full.
    """
    chosen, size, first = list[int](), 0, 0
    last: Tokens = []

    def added(before: Tokens, tokens: Tokens) -> int:
        return len(tokens) - shares * shared_length([before, tokens])

    for group in groups:
        ordered = sorted(enumerate(group, first), key=lambda each: tuple(each[1]))
        first += len(group)
        sequences = [tokens for _, tokens in ordered]
        costs = list(map(added, [last, *sequences], sequences))
        common = max((len(tokens) - cost for tokens, cost in zip(sequences[1:], costs[1:], strict=True)), default=0)
        stretched = common + min(common // 2, MAX_ANSWER_TOKENS_IN_A_LONG_PASS)
        room = max(most, min(stretched, largest or stretched))
        for at, ((number, last), cost) in enumerate(zip(ordered, costs, strict=True)):
            if chosen and (size + cost > room if at else size + sum(costs) > most):
                yield chosen
                chosen, size, cost = [], 0, len(last)
            chosen.append(number)
            size += cost
    if chosen:
        yield chosen
