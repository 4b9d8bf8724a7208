"""Puts an adapter's samplings into the embedded sampler's batches, and hands each row's answer back as it ends."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tunery.engine.grammar import Grammar
from tunery.engine.model import LoadedModel
from tunery.engine.tokens import RowParams, SamplingParams, Token, batch_rows, offset_seed
from tunery.learner.decoding.batches import Batch, FrozenWeights
from tunery.schemas import pool_operations as wire
from tunery.training_pool.meter import Account
from tunery.training_pool.sampling.types import Row, Sampling


@dataclass(eq=False)
class Request:
    """A sampling that the embedded sampler has taken."""

    sampling: Sampling
    grammars: list[Grammar]  # one for each of its schemas
    rows_left: int

    @property
    def may_merge(self) -> bool:
        """Whether its rows draw the same numbers in any batch."""
        return all(row.seed is not None for row in self.sampling.rows)


class Cohort:
    """Rows that are prefilled together and then decoded as one batch. Each is a request and the index of its row."""

    def __init__(self, model: LoadedModel, weights: FrozenWeights, rows: Sequence[tuple[Request, int]]) -> None:
        first, offset = rows[0]
        request = first.sampling.request
        own = [each.sampling.rows[index] for each, index in rows]
        grammars = [
            None if row.prompt.schema_index is None else each.grammars[row.prompt.schema_index]
            for (each, _), row in zip(rows, own, strict=True)
        ]
        sampling = SamplingParams(max(row.max_tokens for row in own), request.temperature, seed=request.seed)
        self.batch = Batch(
            model,
            weights,
            [row.prompt.token_ids for row in own],
            offset_seed(sampling, offset),
            grammars,
            may_round=True,
            row_params=[RowParams(row.max_tokens, row.seed) for row in own],
        )
        self.size = len(rows)
        self.accounts = Counter[Account](each.sampling.account for each, _ in rows)  # of the unfinished rows
        self._rows = rows

    def hand_back(self, version: int) -> list[Request]:
        """Hand back the answers that have just ended, and return the requests that now have all of theirs."""
        answered = []
        for place, tokens in self.batch.pop_ended():
            request, index = self._rows[place]
            request.sampling.answer(index, _answer(tokens, version))
            request.rows_left -= 1
            self.accounts[request.sampling.account] -= 1
            if not request.rows_left:
                answered.append(request)
        return answered


def cohorts_of(model: LoadedModel, weights: FrozenWeights, requests: Sequence[Request]) -> list[Cohort]:
    """Divide the requests' rows, in order, into cohorts that each fit the KV cache. They must have one temperature."""
    rows = [(request, index) for request in requests for index in range(len(request.sampling.rows))]
    size = rows_that_fit([request.sampling.rows[index] for request, index in rows], model.hardware.sampling_tokens)
    return [Cohort(model, weights, rows[first : first + size]) for first in range(0, len(rows), size)]


def rows_that_fit(rows: Sequence[Row], cache_tokens: int) -> int:
    """Return how many rows like these make a batch, whose KV cache holds `cache_tokens`."""
    longest_answer = SamplingParams(max(row.max_tokens for row in rows))
    return batch_rows([row.prompt.token_ids for row in rows], longest_answer, cache_tokens)


def _answer(tokens: list[Token], version: int) -> wire.Answer:
    return wire.Answer(
        token_ids=[token.id for token in tokens],
        logprobs=[token.sampled_logprob for token in tokens],
        finish_reason=tokens[-1].finish_reason,
        version=version,
    )
