"""Samples whole answers from the model being trained, on the job's training pool."""

import itertools
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol, Self

from tunery.engine.text import Tokenizer
from tunery.engine.tokens import SamplingParams, Token, batch_rows, offset_seed
from tunery.learner.steps.data import schema_index
from tunery.learner.steps.types import Rollout
from tunery.schemas import pool_operations as wire
from tunery.schemas.models import CatalogEntry
from tunery.schemas.pool_operations import JsonSchema

_TOKEN_BYTES = 8  # the most that a prompt's token adds to a request


@dataclass(frozen=True)
class TextModel:
    """What a runner has of the base model: all that turns conversations into tokens and back, but no weights."""

    entry: CatalogEntry  # its `context_length` is what the training pool has memory for
    tokenizer: Tokenizer
    end_ids: frozenset[int]  # the tokens that end the assistant's turn


@dataclass(frozen=True)
class Sample:
    """One answer to a prompt, or one episode. `tokens` has only the tokens that the model sampled."""

    prompt_ids: list[int]
    tokens: list[Token]
    text: str
    # In an episode: the token ids of each turn's tool results, by how many of `tokens` came before them.
    tool_results: dict[int, list[int]] = field(default_factory=dict)
    schema: JsonSchema | None = None  # what the answer was held to
    version: int = 0  # how many updates the oldest weights that drew any of its tokens had had

    @classmethod
    def of(
        cls,
        model: TextModel,
        prompt_ids: list[int],
        tokens: list[Token],
        schema: JsonSchema | None = None,
        version: int = 0,
    ) -> Self:
        """Make a sample, and decode its text. The text leaves out the end token."""
        text = model.tokenizer.decode([token.id for token in tokens if token.finish_reason != "stop"])
        return cls(prompt_ids, tokens, text, schema=schema, version=version)

    @property
    def truncated(self) -> bool:
        return self.tokens[-1].finish_reason == "length"

    def rollout(self, policy_version: int, score: float | None) -> Rollout:
        """Return the whole sequence for the learner, with the prompt and any tool results in their places."""
        inputs = self.tool_results | {0: self.prompt_ids}
        entries = []
        for count, token in enumerate(self.tokens):
            entries += [(token_id, False, 0.0) for token_id in inputs.get(count, [])]
            entries.append((token.id, True, token.sampled_logprob))
        token_ids, sampled, logprobs = map(list, zip(*entries, strict=True))
        return Rollout(token_ids, sampled, logprobs, policy_version, score, self.truncated, schema=self.schema)


@dataclass(frozen=True)
class TurnPrompt:
    """What one turn of an episode is sampled from. Its draws follow from its own seed, whatever it is batched with."""

    token_ids: list[int]
    max_tokens: int
    seed: int


class SamplingPool(Protocol):
    """The part of `PoolClient` that sampling needs."""

    def sample(self, request: wire.Sample) -> list[Future[wire.Answer]]: ...


@dataclass(frozen=True)
class PoolSampler:
    """Samples on the pool, in requests that each fit one batch. Abandoning the pool's samplings fails the futures."""

    pool: SamplingPool
    model: TextModel
    batch_tokens: int

    def __call__(self, prompts: Sequence[list[int]], sampling: SamplingParams) -> list[Sample]:
        """Sample one answer to each prompt, and wait for them all."""
        return [future.result() for future in self.start(prompts, sampling)]

    def start(
        self,
        prompts: Sequence[list[int]],
        sampling: SamplingParams,
        schemas: Sequence[JsonSchema | None] = (),
        step: int = 0,
    ) -> list[Future[Sample]]:
        """Start sampling one answer to each prompt. `schemas` is empty, or has what each answer is held to."""
        size = self._batch_rows(prompts, sampling)
        rows = list(zip(prompts, schemas or [None] * len(prompts), strict=True))
        answers = []
        for first in range(0, len(rows), size):
            answers += self.pool.sample(_request(rows[first : first + size], offset_seed(sampling, first), step))
        return [self._as_sample(answer, *row) for answer, row in zip(answers, rows, strict=True)]

    def start_turns(self, turns: Sequence[TurnPrompt], temperature: float, step: int) -> list[Future[Sample]]:
        """Start sampling one turn of each of several episodes."""
        prompts = [turn.token_ids for turn in turns]
        size = self._batch_rows(prompts, SamplingParams(max(turn.max_tokens for turn in turns)))
        answers = []
        for first in range(0, len(turns), size):
            batch = turns[first : first + size]
            request = wire.Sample(
                prompts=[wire.Prompt(token_ids=t.token_ids, seed=t.seed, max_tokens=t.max_tokens) for t in batch],
                max_tokens=max(turn.max_tokens for turn in batch),
                temperature=temperature,
                step=step,
            )
            answers += self.pool.sample(request)
        return [self._as_sample(answer, prompt, None) for answer, prompt in zip(answers, prompts, strict=True)]

    def _batch_rows(self, prompts: Sequence[list[int]], sampling: SamplingParams) -> int:
        return batch_rows(prompts, sampling, min(self.batch_tokens, wire.MAX_OPERATION_BYTES // _TOKEN_BYTES))

    def _as_sample(self, answer: Future[wire.Answer], prompt: list[int], schema: JsonSchema | None) -> Future[Sample]:
        sample: Future[Sample] = Future()
        sample.set_running_or_notify_cancel()

        def decode(ended: Future[wire.Answer]) -> None:
            try:
                sample.set_result(
                    Sample.of(self.model, prompt, _tokens(ended.result()), schema, ended.result().version)
                )
            except Exception as error:
                sample.set_exception(error)

        answer.add_done_callback(decode)
        return sample


def _request(rows: Sequence[tuple[list[int], JsonSchema | None]], sampling: SamplingParams, step: int) -> wire.Sample:
    schemas: list[JsonSchema] = []
    indexed = [(prompt, schema_index(schema, schemas)) for prompt, schema in rows]
    prompts = [
        wire.Prompt(token_ids=prompt, count=len(list(equal_rows)), schema_index=index)
        for (prompt, index), equal_rows in itertools.groupby(indexed)
    ]
    return wire.Sample(
        prompts=prompts,
        schemas=schemas,
        max_tokens=sampling.max_tokens,
        temperature=sampling.temperature,
        seed=sampling.seed,
        step=step,
    )


def _tokens(answer: wire.Answer) -> list[Token]:
    reasons = [None] * (len(answer.token_ids) - 1) + [answer.finish_reason]
    return [
        Token(0, token_id, logprob, logprob, [], reason)
        for token_id, logprob, reason in zip(answer.token_ids, answer.logprobs, reasons, strict=True)
    ]
