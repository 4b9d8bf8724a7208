"""Continuous batching: every step is one forward pass for all running generations, whatever their adapters."""

import logging
import queue
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch

from tunery.engine.embedded.batch import Batcher, Feed
from tunery.engine.embedded.generation import Generation
from tunery.engine.embedded.prefix_cache import PrefixCache
from tunery.memory.footprints import ENGINE_MAX_RUNNING, ENGINE_PROMPT_TOKENS_A_STEP

log = logging.getLogger(__name__)
T = TypeVar("T")

STUCK_SECONDS = 300.0
MAX_RUNNING = ENGINE_MAX_RUNNING
# A long prompt is read in parts, so that it holds up the answers in progress only briefly.
PROMPT_TOKENS_A_STEP = ENGINE_PROMPT_TOKENS_A_STEP


class Scheduler:
    def __init__(self, batcher: Batcher, cache_tokens: int) -> None:
        self._batcher = batcher
        self._cache_tokens = cache_tokens
        self._prefixes = PrefixCache(cache_tokens // 4)
        self._arrivals: queue.SimpleQueue[Generation | Callable[[], None]] = queue.SimpleQueue()
        self._waiting: deque[Generation] = deque()
        self._running: list[Generation] = []
        self._step_began_at = 0.0

    @property
    def load(self) -> int:
        """How many generations are running or waiting."""
        return self._arrivals.qsize() + len(self._waiting) + len(self._running)

    @property
    def stuck(self) -> bool:
        return bool(self._running) and time.monotonic() - self._step_began_at > STUCK_SECONDS

    def submit(self, generation: Generation) -> None:
        """It starts when the cache has room for its prompt."""
        self._arrivals.put(generation)

    def between_steps(self, work: Callable[[], T]) -> Future[T]:
        """Run other tensor work on the scheduler's thread.

        OpenMP starts a team for each thread that computes, and with more threads than cores they all slow down.
        """
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)

        self._arrivals.put(run)
        return future

    def step(self) -> None:
        """Waits for a generation if there is none."""
        while not self._arrivals.empty() or not (self._waiting or self._running):
            if isinstance(arrival := self._arrivals.get(), Generation):
                self._waiting.append(arrival)
            else:
                arrival()
        self._step_began_at = time.monotonic()
        while self._waiting and (self._waiting[0].over or self._has_room(self._waiting[0])):
            self._running.append(self._waiting.popleft())
        live = [generation for generation in self._running if not generation.over]
        try:
            # When answers have outgrown the cache, the oldest goes on alone until its end makes room.
            self._advance(live if self._held_tokens() <= self._cache_tokens else live[:1])
        except Exception as error:
            log.exception("A forward pass failed")
            for generation in self._running:
                generation.fail(error)
        self._running = [generation for generation in self._running if not generation.over]

    def _has_room(self, generation: Generation) -> bool:
        fits = self._held_tokens() + generation.held_tokens <= self._cache_tokens
        return (fits and len(self._running) < MAX_RUNNING) or not self._running

    def _held_tokens(self) -> int:
        return sum(generation.held_tokens for generation in self._running)

    @torch.inference_mode()
    def _advance(self, generations: list[Generation]) -> None:
        plan: list[tuple[Generation, list[Feed]]] = []
        budget = PROMPT_TOKENS_A_STEP
        for generation in generations:
            if budget or not generation.reading:
                plan.append((generation, feeds := generation.feeds(self._batcher, self._prefixes, budget)))
                budget -= len(feeds[0].token_ids) if generation.reading else 0
        if not plan:
            return
        plan.sort(key=lambda entry: entry[0].task.lora.serial)
        logits = self._batcher.forward([feed for _, feeds in plan for feed in feeds])
        for (generation, _), own in zip(plan, logits.split([len(feeds) for _, feeds in plan]), strict=True):
            try:
                generation.advance(own, self._prefixes)
            except Exception as error:  # one tenant's broken adapter must not end the others' answers
                log.exception("A generation failed")
                generation.fail(error)
