"""The state of one prompt while it is being answered. Each choice that was asked for (OpenAI's `n`) is a row."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from tunery.engine.embedded.batch import Batcher, KVCache, Segment
from tunery.engine.embedded.prefix_cache import PrefixCache
from tunery.engine.linear import Lora
from tunery.engine.model import LoadedModel
from tunery.engine.sampling import FinishReason, SamplingParams, Token, TokenSampler
from tunery.engine.text import TextStream

if TYPE_CHECKING:  # generating without a schema needs no llguidance
    from tunery.engine.embedded.grammar import Grammar


@dataclass(frozen=True)
class Piece:
    """One sampled token of one row, with the text that it releases to the client."""

    token: Token
    text: str
    finish_reason: FinishReason | None


@dataclass(frozen=True)
class Task:
    """What to generate for one prompt."""

    prompt: list[int]
    rows: range  # the indices of this prompt's choices in the reply
    lora: Lora
    sampling: SamplingParams
    stops: list[str]
    cache_salt: str  # only requests with the same salt share cached prefixes
    grammar: "Grammar | None" = None


class Generation:
    """A task in progress. It prefills the prompt once, and then decodes one token a step for each row.

    `deliver` gets each step's pieces, or the error that ended the generation. Every method but `cancel` runs on the
    scheduler's thread, and so does `deliver`.
    """

    def __init__(self, model: LoadedModel, task: Task, deliver: Callable[[list[Piece] | Exception], None]) -> None:
        self.task = task
        self.cached_tokens = 0  # how much of the prompt came from the prefix cache
        self.done = False
        self._deliver = deliver
        self._cache_owner = (task.cache_salt, task.lora.serial)
        self._token_sampler = TokenSampler(len(task.rows), task.sampling, model.end_ids)
        self._text_streams = [TextStream(model.tokenizer, task.stops) for _ in task.rows]
        self._caches: list[KVCache] = []
        self._last_tokens: dict[int, int] = {}  # by row

    @property
    def held_tokens(self) -> int:
        """The tokens in this generation's KV caches. During prefill, the tokens that will be there once it ends."""
        if self.prefilling:
            return len(self.task.rows) * len(self.task.prompt)
        return sum(cache.length for cache in self._caches)

    @property
    def prefilling(self) -> bool:
        """Whether the prompt is still being processed, so that no token has been sampled yet."""
        return not self._last_tokens

    def cancel(self) -> None:
        self.done = True

    def fail(self, error: Exception) -> None:
        self.done = True
        self._deliver(error)

    def segments(self, batcher: Batcher, prefixes: PrefixCache, prompt_tokens: int) -> list[Segment]:
        """Return the next pass's input: up to `prompt_tokens` more of the prompt, or each running row's last token."""
        task = self.task
        if not self._caches:
            self._caches = [prefixes.restore(self._cache_owner, task.prompt) or batcher.new_cache()]
            self.cached_tokens = self._caches[0].length
        if self.prefilling:
            prefilled = self._caches[0].length
            return [Segment(self._caches[0], task.lora, task.prompt[prefilled : prefilled + prompt_tokens])]
        return [Segment(self._caches[row], task.lora, [self._last_tokens[row]]) for row in self._token_sampler.rows]

    def advance(self, logits_RV: torch.Tensor, prefixes: PrefixCache) -> None:
        """Sample and deliver each running row's next token from the pass's logits, unless prefill is unfinished."""
        task = self.task
        if self.prefilling:
            prompt_cache = self._caches[0]
            if prompt_cache.length < len(task.prompt):
                return
            prefixes.store(self._cache_owner, task.prompt, prompt_cache)
            self._caches += [prompt_cache.copy_prefix(prompt_cache.length) for _ in task.rows[1:]]
            logits_RV = logits_RV.expand(len(task.rows), -1)
        allowed_RV = task.grammar.allowed(self._token_sampler.rows, logits_RV) if task.grammar else None
        pieces = [self._piece(token) for token in self._token_sampler.choose(logits_RV, allowed_RV)]
        if not self._token_sampler.rows:
            self.done = True
        self._deliver(pieces)

    def _piece(self, token: Token) -> Piece:
        self._last_tokens[token.row] = token.id
        if self.task.grammar:
            self.task.grammar.advance(token.row, token.id)
        stream = self._text_streams[token.row]
        reason = token.finish_reason
        text = stream.push(None if reason == "stop" else token.id, last=reason is not None)
        if stream.stopped:
            reason = "stop"
            self._token_sampler.finish(token.row)
        if reason:  # free the finished row's KV cache
            self._caches[token.row] = self._caches[token.row].copy_prefix(0)
        return Piece(replace(token, row=self.task.rows[token.row]), text, reason)
