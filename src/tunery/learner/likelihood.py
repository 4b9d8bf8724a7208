"""Computes the logprobs of given tokens, with gradients.

Tensor names end in their axes: N scored tokens, M the model's width, V vocabulary.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from tunery.engine.model import LoadedModel
from tunery.learner.fused import fused_network
from tunery.learner.trees import PrefixTree
from tunery.learner.types import MaskedTokens
from tunery.memory.footprints import LOGITS_AT_ONCE


def likelihood(
    model: LoadedModel, sequences: Sequence[MaskedTokens], temperature: float = 1
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the sampled tokens' logprobs, one sequence after another, and whether each token was the likeliest."""
    scored = [
        (row, position)
        for row, sequence in enumerate(sequences)
        for position, sampled in enumerate(sequence.sampled)
        if sampled
    ]
    network = fused_network(model)
    if not network:
        return _likelihood_by_transformers(model.network, sequences, scored, temperature)
    tree = PrefixTree(network, [sequence.token_ids[:-1] for sequence in sequences])
    # Each pair is the index of the token that predicts, and the id that it must predict. Equal pairs are computed once.
    pairs = network.tensor([(tree.paths[row][at - 1], sequences[row].token_ids[at]) for row, at in scored])
    distinct, inverse_N = pairs.unique(dim=0, return_inverse=True)
    hidden_NM = network.hidden_states(network.adapter(), tree.ids_L, tree.positions_L, tree.attend, distinct[:, 0])
    logprobs_N, is_top_N = _head(hidden_NM, network.head_VM, distinct[:, 1], temperature, hidden_NM.requires_grad)
    return logprobs_N[inverse_N], is_top_N[inverse_N]


class _Head(torch.autograd.Function):
    """The output head and its log-softmax, a chunk of tokens at a time.

    The forward pass also computes each logprob's gradient, so that the logits are neither kept nor computed again.
    """

    @staticmethod
    def forward(
        context: Any,
        hidden_NM: torch.Tensor,
        head_VM: torch.Tensor,
        targets_N: torch.Tensor,
        temperature: float,
        needs_gradient: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logprobs = []
        is_top = []
        context.gradients = []
        context.dtype = hidden_NM.dtype
        size = max(1, LOGITS_AT_ONCE[head_VM.device.type] // len(head_VM))
        for chunk_NM, targets_N1 in zip(hidden_NM.split(size), targets_N[:, None].split(size), strict=True):
            logits_NV = (chunk_NM @ head_VM.T).float()
            logits_NV.sub_(logits_NV.amax(1, keepdim=True)).div_(temperature)
            target_logits_N1 = logits_NV.gather(1, targets_N1)
            total_N1 = logits_NV.exp_().sum(1, keepdim=True)
            logprobs.append(target_logits_N1 - total_N1.log())
            is_top.append(target_logits_N1 == 0)
            if needs_gradient:
                logits_NV.scatter_add_(1, targets_N1, -total_N1)  # in place: total * (softmax - one-hot target)
                context.gradients.append((logits_NV.to(head_VM.dtype) @ head_VM) / (-temperature * total_N1))
            del logits_NV  # or two chunks would be held at once
        return torch.cat(logprobs)[:, 0], torch.cat(is_top)[:, 0]

    @staticmethod
    def backward(context: Any, *gradients_N: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return (gradients_N[0][:, None] * torch.cat(context.gradients)).to(context.dtype), None, None, None, None


_head: Callable[..., tuple[torch.Tensor, torch.Tensor]] = _Head.apply


def _likelihood_by_transformers(
    network: Any, sequences: Sequence[MaskedTokens], scored: list[tuple[int, int]], temperature: float
) -> tuple[torch.Tensor, torch.Tensor]:
    ids = pad_sequence([torch.tensor(sequence.token_ids) for sequence in sequences], batch_first=True).to(
        network.device
    )
    rows_N, positions_N = torch.tensor(scored, device=network.device).T
    logits_NV = network(input_ids=ids, use_cache=False).logits[rows_N, positions_N - 1].float() / temperature
    targets_N = ids[rows_N, positions_N]
    return -torch.nn.functional.cross_entropy(logits_NV, targets_N, reduction="none"), logits_NV.argmax(1) == targets_N
