"""Computes the logprobs of given tokens, with gradients.

Tensor names end in their axes: N scored tokens, M the model's width.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import compress, repeat
from typing import Any

import torch

from tunery.engine.grammar import Grammar, Mask
from tunery.engine.model import LoadedModel
from tunery.learner.general.network import GeneralNetwork
from tunery.learner.network import LoraWeights
from tunery.learner.paths import network_for
from tunery.learner.trees import PrefixTree
from tunery.schemas.pool_operations import Datum

Grammars = Sequence[Grammar] | Mapping[int, Grammar]  # by the `schema_index` that names each


def likelihood(
    model: LoadedModel,
    weights: LoraWeights,
    data: Sequence[Datum],
    temperature: float = 1,
    grammars: Grammars = (),
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the targets' logprobs, one datum after another, and whether each target was the likeliest token.

    A datum's `schema_index` names one of the `grammars`.
    """
    # For each target: its datum, the position of the token that predicts it, and its id.
    scored = [
        (row, position, target)
        for row, datum in enumerate(data)
        for position, target in zip(datum.positions, datum.targets, strict=True)
    ]
    network = network_for(model)
    adapter: Any = network.adapter(weights)
    inputs = [datum.token_ids for datum in data]
    masked = any(datum.schema_index is not None for datum in data)
    if isinstance(network, GeneralNetwork) and not network.shares_prefixes:
        rows_N, positions_N, targets_N = network.tensor(scored).T
        hidden_NM = network.padded_hidden_states(adapter, inputs)[rows_N, positions_N]
        return network.head.logprobs(hidden_NM, targets_N, temperature, _masks(data, grammars) if masked else None)
    tree = PrefixTree(network, inputs)
    # Sequences that predict the same id from the same token of the tree share that computation.
    pairs = [(tree.paths[row][position], target) for row, position, target in scored]
    masks = None
    if masked:
        # They must also have the same mask: that of one grammar, which began at the same token.
        origins = [(datum.schema_index, datum.positions[0]) for datum in data]
        inverse, is_first = _number_in_order(zip(pairs, (origins[row] for row, _, _ in scored), strict=True))
        distinct = network.tensor(list(compress(pairs, is_first)))
        inverse_N = network.tensor(inverse)
        masks = compress(_masks(data, grammars), is_first)
    else:
        distinct, inverse_N = network.tensor(pairs).unique(dim=0, return_inverse=True)
    hidden_NM = network.hidden_states(adapter, tree.ids_L, tree.positions_L, tree, distinct[:, 0])
    logprobs_N, is_top_N = network.head.logprobs(hidden_NM, distinct[:, 1], temperature, masks)
    return logprobs_N[inverse_N], is_top_N[inverse_N]


def _masks(data: Sequence[Datum], grammars: Grammars) -> Iterator[Mask]:
    """Yield each target's mask. They are computed anew for each pass, since they are too large to keep."""
    for datum in data:
        index = datum.schema_index
        yield from repeat(None, len(datum.targets)) if index is None else grammars[index].masks_of(datum.targets)


def _number_in_order(keys: Iterable[Hashable]) -> tuple[list[int], list[bool]]:
    """Number the distinct keys as they appear. Return each key's number, and whether that is its first appearance."""
    seen: dict[Hashable, int] = {}
    numbers = []
    is_first = []
    for key in keys:
        is_first.append(key not in seen)
        numbers.append(seen.setdefault(key, len(seen)))
    return numbers, is_first
