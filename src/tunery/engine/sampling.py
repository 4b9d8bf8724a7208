"""Chooses tokens from logits. Serving and training rollouts both sample through this.

Tensor names end in their axes: R rows, T tokens, V vocabulary.
"""

from dataclasses import dataclass
from typing import Literal

import torch

FinishReason = Literal["stop", "length"]
GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    top_logprobs: int = 0


@dataclass(frozen=True)
class Token:
    row: int
    id: int
    logprob: float  # the model's own, which is what an API reports
    sampled_logprob: float  # after temperature, which is what a learner needs
    top: list[tuple[int, float]]
    finish_reason: FinishReason | None


class Chooser:
    """Samples for rows that start together and advance in step."""

    def __init__(self, count: int, sampling: Sampling, end_ids: frozenset[int]) -> None:
        self.rows = list(range(count))  # those not finished
        self._sampling = sampling
        self._end_ids = end_ids
        self._sampled: list[list[int]] = [[] for _ in range(count)]
        self._random = torch.Generator()
        self._random.manual_seed(self._random.seed() if sampling.seed is None else sampling.seed)

    def finish(self, row: int) -> None:
        self.rows = [other for other in self.rows if other != row]

    def choose(self, logits_RV: torch.Tensor, allowed_RV: torch.Tensor | None = None) -> list[Token]:
        """One token for each of `rows`, given their logits in that order."""
        if allowed_RV is not None:  # before the log-probabilities, as on vLLM
            logits_RV = logits_RV.masked_fill(~allowed_RV, -torch.inf)
        logprobs_RV = logits_RV.float().log_softmax(-1)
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
            at_limit = len(self._sampled[row]) >= self._sampling.max_tokens
            reason: FinishReason | None = "stop" if token_id in self._end_ids else "length" if at_limit else None
            alternatives = list(zip(top_ids, top_logprobs, strict=True))
            tokens.append(Token(row, token_id, logprob, sampled_logprob, alternatives, reason))
        self.rows = [token.row for token in tokens if not token.finish_reason]
        return tokens

    def _penalise(self, scores_RV: torch.Tensor) -> torch.Tensor:
        presence, frequency = self._sampling.presence_penalty, self._sampling.frequency_penalty
        if not (presence or frequency):
            return scores_RV
        sampled_RT = torch.tensor([self._sampled[row] for row in self.rows], dtype=torch.long, device=scores_RV.device)
        counts_RV = torch.zeros_like(scores_RV).scatter_add_(1, sampled_RT, scores_RV.new_ones(sampled_RT.shape))
        return scores_RV - presence * counts_RV.sign() - frequency * counts_RV

    def _draw(self, scores_RV: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self._sampling.temperature < GREEDY_BELOW:
            return scores_RV.argmax(-1, keepdim=True), scores_RV
        changed = self._sampling.temperature != 1 or self._sampling.presence_penalty or self._sampling.frequency_penalty
        logprobs_RV = (scores_RV / self._sampling.temperature).log_softmax(-1) if changed else scores_RV
        weights_RV = logprobs_RV.exp().double()
        if self._sampling.top_p < 1:
            sorted_RV, order_RV = weights_RV.sort(descending=True)
            outside_RV = sorted_RV.cumsum(-1) - sorted_RV >= self._sampling.top_p
            weights_RV.scatter_(1, order_RV, sorted_RV.masked_fill(outside_RV, 0))
        # One draw for every row, finished or not, so that a row's text does not depend on when others end.
        draws_R1 = torch.rand(len(self._sampled), 1, generator=self._random, dtype=torch.float64)[self.rows]
        cumulative_RV = weights_RV.cumsum(-1)
        targets_R1 = draws_R1.to(scores_RV.device) * cumulative_RV[:, -1:]
        return torch.searchsorted(cumulative_RV, targets_R1, right=True), logprobs_RV
