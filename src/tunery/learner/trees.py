"""Lays sequences out as a prefix tree, so that the tokens with which several of them begin are computed once.

Tensor names end in their axes: L tokens, H query heads, K key heads, D head size.
"""

from collections.abc import Sequence

import torch
from torch.nn.functional import scaled_dot_product_attention

from tunery.learner.fused import FusedNetwork
from tunery.schemas.estimates import shared_length


class PrefixTree:
    """The tree's tokens in depth-first order (`ids_L`), and attention in which a token sees only its ancestors.

    `paths` has, for each sequence, the indices of its tokens in `ids_L`. The longest sequence comes first in `ids_L`,
    and is called the trunk. It needs only causal attention. The tokens after it are the branches, which need a mask.
    """

    def __init__(self, network: FusedNetwork, sequences: Sequence[Sequence[int]]) -> None:
        self.paths: list[list[int]] = [[] for _ in sequences]
        ids: list[int] = []
        positions: list[int] = []
        subtree_ends: dict[int, int] = {}  # by a token's index: the index after its last descendant
        path: list[int] = []
        previous: Sequence[int] = []
        longest = max(sequences, key=len)
        for row, tokens in sorted(
            enumerate(sequences), key=lambda pair: (-shared_length([longest, pair[1]]), *pair[1])
        ):
            shared = shared_length([previous, tokens])
            subtree_ends |= dict.fromkeys(path[shared:], len(ids))
            self.paths[row] = path = path[:shared] + list(range(len(ids), len(ids) + len(tokens) - shared))
            ids += tokens[shared:]
            positions += range(shared, len(tokens))
            previous = tokens
        self.ids_L = network.tensor(ids)
        self.positions_L = network.tensor(positions)

        # A branch token sees an earlier token only if the branch token lies in the earlier token's subtree.
        size = len(ids)
        self._trunk_length = next((index for index, position in enumerate(positions) if position != index), size)
        index_L = torch.arange(size, device=self.ids_L.device)
        subtree_ends_L = network.tensor([subtree_ends.get(index, size) for index in range(size)])
        branches = index_L[self._trunk_length :, None]
        invisible = (index_L > branches) | (subtree_ends_L <= branches)
        mask = network.head_VM.new_zeros(len(branches), network.heads // network.key_heads, aligned(size))
        self._mask = mask[..., :size].masked_fill_(invisible[:, None], -torch.inf).flatten(0, 1)

    def attend(
        self, _: int, queries_LHD: torch.Tensor, keys_LKD: torch.Tensor, values_LKD: torch.Tensor
    ) -> torch.Tensor:
        """Compute one layer's attention over the tree. Pass this to `FusedNetwork.hidden_states`."""
        trunk = self._trunk_length
        keys_1KLD = keys_LKD.transpose(0, 1)[None]
        # The values are copied, since as a view they would keep their whole projection alive until the backward pass.
        values_1KLD = values_LKD.transpose(0, 1).contiguous()[None]
        trunk_queries, branch_queries = queries_LHD.split([trunk, len(queries_LHD) - trunk])
        trunk_output_LHD = _causal_attention(
            trunk_queries.transpose(0, 1)[None], keys_1KLD[:, :, :trunk], values_1KLD[:, :, :trunk]
        )[0].transpose(0, 1)
        if not len(branch_queries):
            return trunk_output_LHD
        # The heads that share a key are passed as more queries, since CUDA's kernels for masks do not group heads.
        folded = branch_queries.unflatten(1, (keys_1KLD.shape[1], -1)).transpose(0, 1).flatten(1, 2)
        output = scaled_dot_product_attention(folded[None], keys_1KLD, values_1KLD, self._mask)[0]
        branch_output_LHD = output.unflatten(1, (len(branch_queries), -1)).transpose(0, 1).flatten(1, 2)
        return torch.cat([trunk_output_LHD, branch_output_LHD])


def aligned(width: int) -> int:
    """Round a mask's width up. CUDA's attention copies a mask whose rows are not aligned, in every layer."""
    return -(-width // 16) * 16


def _causal_attention(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    # On CUDA only flash attention groups heads, and it needs 16 bits and Ampere. Without it, torch would hold every
    # attention score at once, so each query head gets its own copy of its keys and values instead.
    if queries.is_cuda and (queries.dtype == torch.float32 or torch.cuda.get_device_capability()[0] < 8):
        keys, values = (heads.repeat_interleave(queries.shape[1] // heads.shape[1], 1) for heads in (keys, values))
    return scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
