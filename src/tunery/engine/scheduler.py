"""Runs generations on one thread, a token each in turn, so that a long answer holds up no other."""

import asyncio
import logging
import queue
import threading
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from tunery.engine.decoder import Decoder, FinishReason, Sampling, Token
from tunery.engine.lora import Lora, LoraSwitch
from tunery.engine.model import LoadedModel
from tunery.engine.text import TextStream

log = logging.getLogger(__name__)

MAX_RUNNING = 16


@dataclass(frozen=True)
class Piece:
    token: Token
    text: str
    finish_reason: FinishReason | None


class Generation:
    """One request: a row for each choice that it asks for."""

    def __init__(
        self, model: LoadedModel, lora: Lora, prompts: Sequence[list[int]], sampling: Sampling, stops: list[str]
    ) -> None:
        self.lora = lora
        self.cache_tokens = len(prompts) * (max(map(len, prompts)) + sampling.max_tokens)
        self.over = False
        self._decoder = Decoder(model, prompts, sampling)
        self._texts = [TextStream(model.tokenizer, stops) for _ in prompts]
        self._loop = asyncio.get_running_loop()
        self._results: asyncio.Queue[list[Piece] | Exception | None] = asyncio.Queue()

    async def steps(self) -> AsyncIterator[list[Piece]]:
        while (result := await self._results.get()) is not None:
            if isinstance(result, Exception):
                raise result
            yield result

    def advance(self) -> None:
        try:
            self._deliver([self._piece(token) for token in self._decoder.step()])
        except Exception as error:
            log.exception("A generation failed")
            self._deliver(error)
            self.over = True
        if self._decoder.done:
            self._deliver(None)
            self.over = True

    def _piece(self, token: Token) -> Piece:
        stream = self._texts[token.row]
        text = stream.push(None if token.finish_reason == "stop" else token.id, token.finish_reason is not None)
        if stream.stopped:
            self._decoder.finish(token.row)
        return Piece(token, text, "stop" if stream.stopped else token.finish_reason)

    def _deliver(self, result: list[Piece] | Exception | None) -> None:
        self._loop.call_soon_threadsafe(self._results.put_nowait, result)


class Scheduler:
    def __init__(self, switch: LoraSwitch, cache_tokens: int) -> None:
        self._switch = switch
        self._cache_tokens = cache_tokens
        self._arrivals: queue.SimpleQueue[Generation] = queue.SimpleQueue()
        self._waiting: deque[Generation] = deque()
        self._running: list[Generation] = []
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def load(self) -> int:
        """How many generations are running or waiting."""
        return self._arrivals.qsize() + len(self._waiting) + len(self._running)

    def submit(self, generation: Generation) -> None:
        """Start it when the cache has room. Setting its `over` stops it."""
        self._arrivals.put(generation)

    def _run(self) -> None:
        while True:
            while not self._arrivals.empty() or not (self._waiting or self._running):
                self._waiting.append(self._arrivals.get())
            while self._waiting and self._has_room(self._waiting[0]):
                self._running.append(self._waiting.popleft())
            self._take_turns()

    def _has_room(self, generation: Generation) -> bool:
        held = sum(running.cache_tokens for running in self._running)
        fits = len(self._running) < MAX_RUNNING and held + generation.cache_tokens <= self._cache_tokens
        return fits or not self._running

    def _take_turns(self) -> None:
        for generation in self._running:
            if not generation.over:
                self._switch.active = generation.lora
                generation.advance()
        self._running = [generation for generation in self._running if not generation.over]
