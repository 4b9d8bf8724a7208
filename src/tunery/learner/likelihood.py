"""How likely the network finds given tokens, with gradients.

Tensor names end in their axes: N scored tokens, M the model's width, V vocabulary.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from tunery.engine.model import LoadedModel
from tunery.learner.fused import fused
from tunery.learner.trees import Tree
from tunery.learner.types import Masked
from tunery.memory.footprints import LOGITS_AT_ONCE


def likelihood(
    model: LoadedModel, sequences: Sequence[Masked], temperature: float = 1
) -> tuple[torch.Tensor, torch.Tensor]:
    """The marked tokens' log-probabilities, one sequence after another, and whether each was the likeliest."""
    marked = [(row, at) for row, each in enumerate(sequences) for at, wanted in enumerate(each.sampled) if wanted]
    if not (network := fused(model)):
        return _by_transformers(model.network, sequences, marked, temperature)
    tree = Tree(network, [each.token_ids[:-1] for each in sequences])
    pairs = network.tensor([(tree.places[row][at - 1], sequences[row].token_ids[at]) for row, at in marked])
    distinct, again_N = pairs.unique(dim=0, return_inverse=True)
    hidden_NM = network.hidden(network.adapter(), tree.ids_L, tree.positions_L, tree.attend, distinct[:, 0])
    logprobs_N, hits_N = _head(hidden_NM, network.head_VM, distinct[:, 1], temperature, hidden_NM.requires_grad)
    return logprobs_N[again_N], hits_N[again_N]


class _Head(torch.autograd.Function):
    """Works out each log-probability's gradient at once, so that logits are neither kept nor made a second time."""

    @staticmethod
    def forward(
        context: Any,
        hidden_NM: torch.Tensor,
        head_VM: torch.Tensor,
        targets_N: torch.Tensor,
        temperature: float,
        learning: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logprobs, hits, slopes = [], [], []
        size = max(1, LOGITS_AT_ONCE[head_VM.device.type] // len(head_VM))
        for some_NM, targets_N1 in zip(hidden_NM.split(size), targets_N[:, None].split(size), strict=True):
            logits_NV = (some_NM @ head_VM.T).float()
            logits_NV.sub_(logits_NV.amax(1, keepdim=True)).div_(temperature)
            own_N1 = logits_NV.gather(1, targets_N1)
            total_N1 = logits_NV.exp_().sum(1, keepdim=True)
            logprobs.append(own_N1 - total_N1.log())
            hits.append(own_N1 == 0)
            if learning:
                excess_NV = logits_NV.scatter_add_(1, targets_N1, -total_N1)
                slopes.append((excess_NV.to(head_VM.dtype) @ head_VM) / (-temperature * total_N1))
                del excess_NV
            del logits_NV  # or two chunks would be held at once
        context.slopes, context.dtype = slopes, hidden_NM.dtype
        return torch.cat(logprobs)[:, 0], torch.cat(hits)[:, 0]

    @staticmethod
    def backward(context: Any, *gradients_N: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return (gradients_N[0][:, None] * torch.cat(context.slopes)).to(context.dtype), None, None, None, None


_head: Callable[..., tuple[torch.Tensor, torch.Tensor]] = _Head.apply


def _by_transformers(
    network: Any, sequences: Sequence[Masked], marked: list[tuple[int, int]], temperature: float
) -> tuple[torch.Tensor, torch.Tensor]:
    ids = pad_sequence([torch.tensor(each.token_ids) for each in sequences], batch_first=True).to(network.device)
    rows_N, places_N = torch.tensor(marked, device=network.device).T
    logits_NV = network(input_ids=ids, use_cache=False).logits[rows_N, places_N - 1].float() / temperature
    targets_N = ids[rows_N, places_N]
    return -torch.nn.functional.cross_entropy(logits_NV, targets_N, reduction="none"), logits_NV.argmax(1) == targets_N
