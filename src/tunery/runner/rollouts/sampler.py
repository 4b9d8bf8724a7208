"""Samples whole answers from the model being trained."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from tunery.engine.model import LoadedModel
from tunery.engine.sampling import Sampling, Token
from tunery.learner.fused import fused
from tunery.learner.types import Rollout
from tunery.runner.rollouts import decoder, fused_decoder
from tunery.schemas.models import MAX_SAMPLED_ROWS


@dataclass(frozen=True)
class Sample:
    prompt_ids: list[int]
    tokens: list[Token]
    text: str
    # In an episode: what the model was given after so many of its own tokens.
    results: dict[int, list[int]] = field(default_factory=dict)

    @classmethod
    def of(cls, model: LoadedModel, prompt_ids: list[int], tokens: list[Token]) -> Self:
        return cls(prompt_ids, tokens, model.tokenizer.decode([t.id for t in tokens if t.finish_reason != "stop"]))

    @property
    def truncated(self) -> bool:
        return self.tokens[-1].finish_reason == "length"

    def rollout(self, policy_version: int, score: float | None) -> Rollout:
        given, entries = self.results | {0: self.prompt_ids}, []
        for count, token in enumerate(self.tokens):
            entries += [(token_id, False, 0.0) for token_id in given.get(count, [])]
            entries.append((token.id, True, token.sampled_logprob))
        token_ids, sampled, logprobs = map(list, zip(*entries, strict=True))
        return Rollout(token_ids, sampled, logprobs, policy_version, score, self.truncated)


Sampler = Callable[[Sequence[list[int]], Sampling, Callable[[], None]], Iterator[Sample]]


def sample(
    model: LoadedModel, prompts: Sequence[list[int]], sampling: Sampling, on_progress: Callable[[], None] = lambda: None
) -> Iterator[Sample]:
    """One answer to each prompt, in order and as soon as it can be, from batches that fit the hardware's cache."""
    longest = max(map(len, prompts)) + sampling.max_tokens
    size = max(1, min(MAX_SAMPLED_ROWS, model.hardware.sampling_tokens // longest))
    for first in range(0, len(prompts), size):
        batch = prompts[first : first + size]
        seed = None if sampling.seed is None else sampling.seed + first
        answers: list[list[Token]] = [[] for _ in batch]
        given = 0
        for step in _decode(model, batch, replace(sampling, seed=seed), on_progress):
            for token in step:
                answers[token.row].append(token)
            on_progress()
            while given < len(batch) and answers[given][-1].finish_reason:
                yield Sample.of(model, batch[given], answers[given])
                given += 1


def _decode(
    model: LoadedModel, prompts: Sequence[list[int]], sampling: Sampling, on_progress: Callable[[], None]
) -> Iterator[list[Token]]:
    if not (network := fused(model)):
        return decoder.decode(model, prompts, sampling)
    return fused_decoder.decode(model, network, prompts, sampling, on_progress)
