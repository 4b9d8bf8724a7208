"""Samples tokens from logits. Both the embedded engine and training rollouts use this module.

A row is one answer that is being sampled. Tensor names end in their axes: R rows, T tokens, V vocabulary.
"""

import random
from collections.abc import Sequence

import numpy
import torch

from tunery.engine.grammar import GrammarStates, forbidden
from tunery.engine.tokens import FinishReason, RowParams, SamplingParams, Token

GREEDY_BELOW = 1e-5  # a lower temperature always takes the likeliest token


class TokenSampler:
    """Samples tokens for `count` rows that start together and each gain one token a step.

    `row_params` is empty, or has an entry for each row.
    """

    def __init__(
        self,
        count: int,
        sampling: SamplingParams,
        end_ids: frozenset[int],
        grammar_states: GrammarStates | None = None,
        row_params: Sequence[RowParams] = (),
    ) -> None:
        self.rows = list(range(count))  # the unfinished rows
        self._sampling = sampling
        self._end_ids = end_ids
        self._grammar_states = grammar_states
        self._sampled: list[list[int]] = [[] for _ in range(count)]
        self._random = torch.Generator()
        self._random.manual_seed(self._random.seed() if sampling.seed is None else sampling.seed)
        self.max_tokens = [each.max_tokens for each in row_params] or [sampling.max_tokens] * count
        self._own_randoms = {row: random.Random(own.seed) for row, own in enumerate(row_params) if own.seed is not None}

    def finish(self, row: int) -> None:
        """Stop sampling for a row early, as when it has written a stop string."""
        self.rows = [other for other in self.rows if other != row]

    def choose(self, logits_RV: torch.Tensor) -> list[Token]:
        """Sample one token for each unfinished row. The logits must be in the order of `rows`."""
        logprobs_RV = self._masked(logits_RV).float().log_softmax(-1)
        if logprobs_RV[:, 0].isnan().any():  # one bad logit spoils its whole row
            raise FloatingPointError("the model's output is not a number")
        ids_R1, sampled_logprobs_RV = self._draw(self._penalise(logprobs_RV))
        top = logprobs_RV.topk(self._sampling.top_logprobs)
        tokens = []
        for row, (token_id,), (logprob,), (sampled_logprob,), top_ids, top_logprobs in zip(
            self.rows,
            ids_R1.tolist(),
            logprobs_RV.gather(1, ids_R1).tolist(),
            sampled_logprobs_RV.gather(1, ids_R1).tolist(),
            top.indices.tolist(),
            top.values.tolist(),
            strict=True,
        ):
            self._sampled[row].append(token_id)
            if self._grammar_states:
                self._grammar_states.advance(row, token_id)
            reason: FinishReason | None = None
            if token_id in self._end_ids:
                reason = "stop"
            elif len(self._sampled[row]) >= self.max_tokens[row]:
                reason = "length"
            alternatives = list(zip(top_ids, top_logprobs, strict=True))
            tokens.append(Token(row, token_id, logprob, sampled_logprob, alternatives, reason))
        self.rows = [token.row for token in tokens if not token.finish_reason]
        return tokens

    def _masked(self, logits_RV: torch.Tensor) -> torch.Tensor:
        """Rule out the tokens that the rows' grammars forbid. As in vLLM, that comes before the softmax."""
        if not self._grammar_states:
            return logits_RV
        return logits_RV.masked_fill(forbidden(self._grammar_states.masks(self.rows), logits_RV), -torch.inf)

    def _penalise(self, scores_RV: torch.Tensor) -> torch.Tensor:
        presence = self._sampling.presence_penalty
        frequency = self._sampling.frequency_penalty
        if not (presence or frequency):
            return scores_RV
        sampled_RT = torch.tensor([self._sampled[row] for row in self.rows], dtype=torch.long, device=scores_RV.device)
        counts_RV = torch.zeros_like(scores_RV).scatter_add_(1, sampled_RT, scores_RV.new_ones(sampled_RT.shape))
        return scores_RV - presence * counts_RV.sign() - frequency * counts_RV

    def _draw(self, scores_RV: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each row's sampled token id, and the logprobs of the distribution after temperature."""
        sampling = self._sampling
        if sampling.temperature < GREEDY_BELOW:
            return scores_RV.argmax(-1, keepdim=True), scores_RV
        needs_softmax = sampling.temperature != 1 or sampling.presence_penalty or sampling.frequency_penalty
        logprobs_RV = (scores_RV / sampling.temperature).log_softmax(-1) if needs_softmax else scores_RV
        weights_RV = logprobs_RV.exp().double()
        if 0 < sampling.top_k < weights_RV.shape[1]:  # as in vLLM, `top_p` is then a share of what this leaves
            least_R1 = logprobs_RV.topk(sampling.top_k, sorted=False).values.amin(-1, keepdim=True)
            weights_RV.masked_fill_(logprobs_RV < least_R1, 0)
            weights_RV /= weights_RV.sum(-1, keepdim=True)
        if sampling.top_p < 1:
            weights_RV.masked_fill_(weights_RV < _least_kept(weights_RV, sampling.top_p), 0)
        cumulative_RV = weights_RV.cumsum_(-1)
        targets_R1 = self._uniform_draws().to(scores_RV.device) * cumulative_RV[:, -1:]
        return torch.searchsorted(cumulative_RV, targets_R1, right=True), logprobs_RV

    def _uniform_draws(self) -> torch.Tensor:
        """Return a number between 0 and 1 for each unfinished row."""
        # Finished rows draw a number too, so that a row's text does not depend on when the other rows end.
        draws_R1 = torch.rand(len(self._sampled), 1, generator=self._random, dtype=torch.float64)[self.rows]
        if not self._own_randoms:
            return draws_R1
        draws = [
            [self._own_randoms[row].random()] if row in self._own_randoms else draw
            for row, draw in zip(self.rows, draws_R1.tolist(), strict=True)
        ]
        return torch.tensor(draws, dtype=torch.float64)


def _least_kept(weights_RV: torch.Tensor, top_p: float) -> torch.Tensor:
    """Return the least weight among each row's likeliest tokens that together reach `top_p`."""
    # On a CPU, NumPy's sort is many times as fast as torch's.
    sorted_RV = torch.from_numpy(numpy.sort(weights_RV.numpy())) if weights_RV.is_cpu else weights_RV.sort().values
    cumulative_RV = sorted_RV.cumsum(-1)
    dropped_R1 = torch.searchsorted(cumulative_RV, cumulative_RV[:, -1:] - top_p, right=True)
    return sorted_RV.gather(1, dropped_R1.clamp(max=weights_RV.shape[1] - 1))
