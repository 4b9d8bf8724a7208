"""Scores data under an adapter, in passes: its logprobs, its loss and, if they are enabled, its gradient.

The passes are scored in rounds, of one for each of the learner's ranks. On one rank, each pass is a round.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from tunery.engine.grammar import compile_schemas
from tunery.engine.model import LoadedModel
from tunery.learner.likelihood import Grammars, likelihood
from tunery.learner.loss import recipe_losses
from tunery.learner.network import LoraWeights
from tunery.learner.paths import network_for
from tunery.learner.rounds import passes_for_ranks
from tunery.learner.token_losses import token_loss
from tunery.schemas.pool_operations import Datum, Forward, ForwardBackward, Loss, RecipeLoss, Scored, TokenLoss

# Each target takes memory and time in the last layer and the head, and a Tinker client may send any number for a token.
TARGETS_PER_TOKEN = 4

Round = Sequence[Sequence[Datum]]  # a pass for each of the first ranks


@dataclass(frozen=True)
class PassResult:
    logprobs: list[list[float]]  # of each datum's targets
    top_count: int  # how many of the targets were the likeliest token
    loss: float  # this pass's part of the whole
    metric_sums: dict[str, float]  # over the targets


class Scorer(Protocol):
    """Scores several passes at once. A model that is loaded on several ranks has one as `model.network.scorer`."""

    @property
    def passes_at_once(self) -> int: ...

    def score_rounds(
        self, weights: LoraWeights, request: Forward | ForwardBackward, grammars: Grammars, rounds: Sequence[Round]
    ) -> Iterator[list[PassResult]]:
        """Yield each round's results, once its gradient has been added to the weights' own."""


@dataclass(frozen=True)
class _OneRank:
    model: LoadedModel
    passes_at_once = 1

    def score_rounds(
        self, weights: LoraWeights, request: Forward | ForwardBackward, grammars: Grammars, rounds: Sequence[Round]
    ) -> Iterator[list[PassResult]]:
        for (data,) in rounds:
            yield [score_pass(self.model, weights, data, request.temperature, request.loss, grammars)]


def score(
    model: LoadedModel, weights: LoraWeights, request: Forward | ForwardBackward, on_progress: Callable[[], None]
) -> Scored:
    """Score the request's data, with its gradient if that is enabled. `on_progress` is called after each round."""
    grammars = compile_schemas(model, request.schemas)
    scorer: Scorer = getattr(model.network, "scorer", _OneRank(model))
    width = scorer.passes_at_once
    passes = list(_passes_of_pieces(model, request, width))
    rounds = [passes[first : first + width] for first in range(0, len(passes), width)]
    data = [[[piece for _, piece in pieces] for pieces in each] for each in rounds]
    scored = Scored(logprobs=[[] for _ in request.data], top_count=0, loss=0)
    metric_sums = Counter[str]()
    for each, results in zip(rounds, scorer.score_rounds(weights, request, grammars, data), strict=True):
        for pieces, result in zip(each, results, strict=True):
            scored.loss += result.loss
            scored.top_count += result.top_count
            metric_sums.update(result.metric_sums)
            for (index, _), logprobs in zip(pieces, result.logprobs, strict=True):
                scored.logprobs[index] += logprobs
        on_progress()
    target_count = sum(map(len, scored.logprobs))
    scored.metrics = {name: total / target_count for name, total in metric_sums.items()}
    return scored


def score_pass(
    model: LoadedModel,
    weights: LoraWeights,
    data: Sequence[Datum],
    temperature: float,
    loss: Loss | None,
    grammars: Grammars,
) -> PassResult:
    """Score the data, and add the loss's gradient to the weights' own."""
    logprobs_N, is_top_N = likelihood(model, weights, data, temperature, grammars)
    if not logprobs_N.isfinite().all():
        raise FloatingPointError("the model's output is not a number")
    by_datum = logprobs_N.split([len(datum.targets) for datum in data])
    value, metrics = _loss(model, loss, data, by_datum) if loss else (torch.zeros(()), {})
    if not value.isfinite():
        raise FloatingPointError("the loss is not finite")
    if value.requires_grad:
        value.backward()
    return PassResult(
        logprobs=[logprobs.tolist() for logprobs in by_datum],
        top_count=int(is_top_N.sum()),
        loss=value.item(),
        metric_sums={name: mean * len(logprobs_N) for name, mean in metrics.items()},
    )


def _loss(
    model: LoadedModel, loss: Loss, data: Sequence[Datum], logprobs: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, dict[str, float]]:
    """Return one pass's part of the loss, and its metrics."""
    if isinstance(loss, RecipeLoss):
        return recipe_losses(model).of_pass(loss, data, logprobs)
    losses = [
        token_loss(loss, logprobs_T, {name: logprobs_T.new_tensor(values) for name, values in datum.values.items()})
        for datum, logprobs_T in zip(data, logprobs, strict=True)
    ]
    return torch.stack(losses).sum(), {}


def _passes_of_pieces(
    model: LoadedModel, request: Forward | ForwardBackward, ranks: int
) -> Iterator[list[tuple[int, Datum]]]:
    """Yield each pass's data, with their indices. A pass with too many targets for a token loss becomes several."""
    sequences = [datum.token_ids for datum in request.data]
    for indices in passes_for_ranks(sequences, model.hardware, network_for(model).shares_prefixes, ranks):
        data = [(index, request.data[index]) for index in indices]
        if not isinstance(request.loss, TokenLoss):
            yield data
            continue
        limit = TARGETS_PER_TOKEN * max(model.hardware.training_tokens, *(len(datum.token_ids) for _, datum in data))
        pieces: list[tuple[int, Datum]] = []
        targets = 0
        for index, datum in data:
            for piece in _cut(datum, limit):
                if targets + len(piece.targets) > limit:
                    yield pieces
                    pieces = []
                    targets = 0
                pieces.append((index, piece))
                targets += len(piece.targets)
        yield pieces


def _cut(datum: Datum, limit: int) -> Iterator[Datum]:
    """Yield a datum in pieces of at most `limit` targets. Only cross-entropy, a plain sum, can have so many."""
    if len(datum.targets) <= limit:
        yield datum
        return
    for start in range(0, len(datum.targets), limit):
        part = slice(start, start + limit)
        yield Datum(
            token_ids=datum.token_ids[: max(datum.positions[part]) + 1],
            positions=datum.positions[part],
            targets=datum.targets[part],
            values={name: values[part] for name, values in datum.values.items()},
        )
