"""Computes the logprobs of given tokens, with gradients.

Tensor names end in their axes: N scored tokens, M the model's width.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tunery.engine.model import LoadedModel
from tunery.learner.general.network import GeneralNetwork
from tunery.learner.paths import network_for
from tunery.learner.trees import PrefixTree
from tunery.learner.types import MaskedTokens


def likelihood(
    model: LoadedModel, sequences: Sequence[MaskedTokens], temperature: float = 1, adapter: Any = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the sampled tokens' logprobs, one sequence after another, and whether each token was the likeliest.

    `adapter` is an earlier result of `Network.adapter`, to use in place of the current weights.
    """
    # For each sampled token: its sequence, the position of the token that predicts it, and its id.
    scored = [
        (row, position - 1, sequence.token_ids[position])
        for row, sequence in enumerate(sequences)
        for position, sampled in enumerate(sequence.sampled)
        if sampled
    ]
    network = network_for(model)
    adapter = network.adapter() if adapter is None else adapter
    inputs = [sequence.token_ids[:-1] for sequence in sequences]
    if isinstance(network, GeneralNetwork) and not network.shares_prefixes:
        rows_N, positions_N, targets_N = network.tensor(scored).T
        hidden_NM = network.padded_hidden_states(adapter, inputs)[rows_N, positions_N]
        return network.head.logprobs(hidden_NM, targets_N, temperature)
    tree = PrefixTree(network, inputs)
    # Sequences that predict the same id from the same token of the tree share that computation.
    pairs = network.tensor([(tree.paths[row][position], target) for row, position, target in scored])
    distinct, inverse_N = pairs.unique(dim=0, return_inverse=True)
    hidden_NM = network.hidden_states(adapter, tree.ids_L, tree.positions_L, tree, distinct[:, 0])
    logprobs_N, is_top_N = network.head.logprobs(hidden_NM, distinct[:, 1], temperature)
    return logprobs_N[inverse_N], is_top_N[inverse_N]
