"""The sampling core, shared by serving and by training rollouts.

Tensor names end in their axes: R rows, T tokens, V vocabulary.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from transformers import DynamicCache

from tunery.engine.model import LoadedModel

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


class Decoder:
    """Continues each prompt, a token a step. Equal prompts are read once, and finished rows cost nothing."""

    def __init__(self, model: LoadedModel, prompts: Sequence[Sequence[int]], sampling: Sampling) -> None:
        self._model = model
        self._prompts = [tuple(prompt) for prompt in prompts]
        self._sampling = sampling
        self._device = model.network.device
        self._cache = DynamicCache(config=model.network.config)
        self._random = torch.Generator()
        self._random.manual_seed(self._random.seed() if sampling.seed is None else sampling.seed)
        self._rows = list(range(len(prompts)))
        self._finished: set[int] = set()
        self._mask_RT = torch.empty(0)
        self._sampled_RT = torch.empty(len(prompts), 0, dtype=torch.long, device=self._device)

    @property
    def done(self) -> bool:
        return len(self._finished) == len(self._prompts)

    def finish(self, row: int) -> None:
        self._finished.add(row)

    @torch.no_grad()
    def step(self) -> list[Token]:
        """One more token for each unfinished row."""
        logits_RV = self._advance() if self._sampled_RT.shape[1] else self._read_prompts()
        logprobs_RV = logits_RV.log_softmax(-1)
        ids_R1, sampled_logprobs_RV = self._choose(self._penalise(logprobs_RV))
        self._sampled_RT = torch.cat([self._sampled_RT, ids_R1], dim=1)
        at_limit = self._sampled_RT.shape[1] >= self._sampling.max_tokens
        top = logprobs_RV.topk(self._sampling.top_logprobs)
        tokens = []
        for row, (token_id,), (logprob,), (sampled_logprob,), top_ids, top_logprobs in zip(
            self._rows,
            ids_R1.tolist(),
            logprobs_RV.gather(1, ids_R1).tolist(),
            sampled_logprobs_RV.gather(1, ids_R1).tolist(),
            top.indices.tolist(),
            top.values.tolist(),
            strict=True,
        ):
            ended = token_id in self._model.end_ids
            reason: FinishReason | None = "stop" if ended else "length" if at_limit else None
            if reason:
                self.finish(row)
            alternatives = list(zip(top_ids, top_logprobs, strict=True))
            tokens.append(Token(row, token_id, logprob, sampled_logprob, alternatives, reason))
        return tokens

    def _read_prompts(self) -> torch.Tensor:
        distinct = list(dict.fromkeys(self._prompts))
        width = max(map(len, distinct))
        ids_RT = self._tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in distinct])
        self._mask_RT = self._tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in distinct])
        logits_RV = self._forward(ids_RT)
        source_R = self._tensor([distinct.index(prompt) for prompt in self._prompts])
        self._select(source_R)
        return logits_RV[source_R]

    def _advance(self) -> torch.Tensor:
        keep = [at for at, row in enumerate(self._rows) if row not in self._finished]
        if len(keep) < len(self._rows):
            self._rows = [self._rows[at] for at in keep]
            self._sampled_RT = self._sampled_RT[keep]
            self._select(self._tensor(keep))
        self._mask_RT = torch.nn.functional.pad(self._mask_RT, (0, 1), value=1)
        return self._forward(self._sampled_RT[:, -1:])

    def _select(self, rows_R: torch.Tensor) -> None:
        self._cache.batch_select_indices(rows_R)
        self._mask_RT = self._mask_RT[rows_R]

    def _forward(self, ids_RT: torch.Tensor) -> torch.Tensor:
        positions_RT = (self._mask_RT.cumsum(1) - 1).clamp(min=0)[:, -ids_RT.shape[1] :]
        logits_RTV: torch.Tensor = self._model.network(
            input_ids=ids_RT,
            attention_mask=self._mask_RT,
            position_ids=positions_RT,
            cache=self._cache,
            use_cache=True,
            logits_to_keep=1,
        ).logits
        return logits_RTV[:, -1].float()

    def _penalise(self, scores_RV: torch.Tensor) -> torch.Tensor:
        presence, frequency = self._sampling.presence_penalty, self._sampling.frequency_penalty
        if not (presence or frequency):
            return scores_RV
        ones_RT = torch.ones_like(self._sampled_RT, dtype=scores_RV.dtype)
        counts_RV = torch.zeros_like(scores_RV).scatter_add_(1, self._sampled_RT, ones_RT)
        return scores_RV - presence * counts_RV.sign() - frequency * counts_RV

    def _choose(self, scores_RV: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self._sampling.temperature < GREEDY_BELOW:
            return scores_RV.argmax(-1, keepdim=True), scores_RV
        logprobs_RV = (scores_RV / self._sampling.temperature).log_softmax(-1)
        weights_RV = logprobs_RV.exp().double()
        if self._sampling.top_p < 1:
            sorted_RV, order_RV = weights_RV.sort(descending=True)
            outside_RV = sorted_RV.cumsum(-1) - sorted_RV >= self._sampling.top_p
            weights_RV.scatter_(1, order_RV, sorted_RV.masked_fill(outside_RV, 0))
        # One draw for every row, finished or not, so that a row's text does not depend on when others end.
        draws_R1 = torch.rand(len(self._prompts), 1, generator=self._random, dtype=torch.float64)[self._rows]
        cumulative_RV = weights_RV.cumsum(-1)
        targets_R1 = draws_R1.to(self._device) * cumulative_RV[:, -1:]
        return torch.searchsorted(cumulative_RV, targets_R1, right=True), logprobs_RV

    def _tensor(self, values: Sequence[object]) -> torch.Tensor:
        return torch.tensor(values, device=self._device)
