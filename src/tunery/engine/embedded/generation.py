"""One prompt being answered, with a row for each choice that was asked for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from tunery.engine.embedded.batch import Batcher, Context, Feed
from tunery.engine.embedded.prefix_cache import PrefixCache
from tunery.engine.linear import Lora
from tunery.engine.model import LoadedModel
from tunery.engine.sampling import Chooser, FinishReason, Sampling, Token
from tunery.engine.text import TextStream

if TYPE_CHECKING:  # generating without a schema needs no llguidance
    from tunery.engine.embedded.grammar import Grammar


@dataclass(frozen=True)
class Piece:
    token: Token
    text: str
    finish_reason: FinishReason | None


@dataclass(frozen=True)
class Task:
    prompt: list[int]
    rows: range  # its choices' indices in the reply
    lora: Lora
    sampling: Sampling
    stops: list[str]
    cache_salt: str
    grammar: "Grammar | None" = None


class Generation:
    """All but `cancel` runs on the scheduler's thread, and `deliver` is called there."""

    def __init__(self, model: LoadedModel, task: Task, deliver: Callable[[list[Piece] | Exception], None]) -> None:
        self.task = task
        self.cached_tokens = 0
        self.over = False
        self._deliver = deliver
        self._owner = (task.cache_salt, task.lora.serial)
        self._chooser = Chooser(len(task.rows), task.sampling, model.end_ids)
        self._texts = [TextStream(model.tokenizer, task.stops) for _ in task.rows]
        self._contexts: list[Context] = []
        self._last: dict[int, int] = {}

    @property
    def held_tokens(self) -> int:
        """What it has in the cache, or will have once its prompt is read."""
        return sum(c.length for c in self._contexts) if self._last else len(self.task.rows) * len(self.task.prompt)

    @property
    def reading(self) -> bool:
        """Whether it is still on its prompt."""
        return not self._last

    def cancel(self) -> None:
        self.over = True

    def fail(self, error: Exception) -> None:
        self.over = True
        self._deliver(error)

    def feeds(self, batcher: Batcher, prefixes: PrefixCache, prompt_tokens: int) -> list[Feed]:
        """What to run next: up to `prompt_tokens` more of the prompt, or each unfinished row's last token."""
        task = self.task
        if not self._contexts:
            self._contexts = [prefixes.restore(self._owner, task.prompt) or batcher.new_context()]
            self.cached_tokens = self._contexts[0].length
        if self.reading:
            read = self._contexts[0].length
            return [Feed(self._contexts[0], task.lora, task.prompt[read : read + prompt_tokens])]
        return [Feed(self._contexts[row], task.lora, [self._last[row]]) for row in self._chooser.rows]

    def advance(self, logits_RV: torch.Tensor, prefixes: PrefixCache) -> None:
        """Take the logits that its feeds gave."""
        if self.reading:
            task, first = self.task, self._contexts[0]
            if first.length < len(task.prompt):
                return
            prefixes.store(self._owner, task.prompt, first)
            self._contexts += [first.start_of(first.length) for _ in task.rows[1:]]
            logits_RV = logits_RV.expand(len(task.rows), -1)
        allowed_RV = self.task.grammar.allowed(self._chooser.rows, logits_RV) if self.task.grammar else None
        pieces = [self._piece(token) for token in self._chooser.choose(logits_RV, allowed_RV)]
        if not self._chooser.rows:
            self.over = True
        self._deliver(pieces)

    def _piece(self, token: Token) -> Piece:
        self._last[token.row] = token.id
        if self.task.grammar:
            self.task.grammar.advance(token.row, token.id)
        stream = self._texts[token.row]
        text = stream.push(None if token.finish_reason == "stop" else token.id, token.finish_reason is not None)
        if stream.stopped:
            self._chooser.finish(token.row)
        if reason := "stop" if stream.stopped else token.finish_reason:
            self._contexts[token.row] = self._contexts[token.row].start_of(0)
        return Piece(replace(token, row=self.task.rows[token.row]), text, reason)
