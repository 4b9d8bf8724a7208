"""Continuous batching: each step is one forward pass for all running generations, whatever their adapters."""

import logging
import queue
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch

from tunery.engine.embedded.batch import Batcher, Segment
from tunery.engine.embedded.generation import Generation
from tunery.engine.embedded.prefix_cache import PrefixCache
from tunery.memory.footprints import ENGINE_MAX_RUNNING, ENGINE_PROMPT_TOKENS_A_STEP

log = logging.getLogger(__name__)
T = TypeVar("T")

STUCK_SECONDS = 300.0


class Scheduler:
    """Admits generations in order of arrival, as far as `cache_tokens` of KV cache allow, and steps them together.

    One thread calls `step` in a loop. Any thread may call `submit` and `between_steps`.
    """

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
        """Whether the current step has taken so long that the engine should be restarted."""
        return bool(self._running) and time.monotonic() - self._step_began_at > STUCK_SECONDS

    def submit(self, generation: Generation) -> None:
        """Queue a generation. It starts when the KV cache has room for its prompt."""
        self._arrivals.put(generation)

    def between_steps(self, work: Callable[[], T]) -> Future[T]:
        """Run other tensor work, such as loading an adapter, on the scheduler's thread.

        OpenMP starts a team of threads for each thread that computes, and with more threads than cores they all slow
        down.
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
        """Admit the waiting generations that fit, and run one forward pass. Block while there is nothing to do."""
        while not self._arrivals.empty() or not (self._waiting or self._running):
            arrival = self._arrivals.get()
            if isinstance(arrival, Generation):
                self._waiting.append(arrival)
            else:
                arrival()
        self._step_began_at = time.monotonic()
        while self._waiting and (self._waiting[0].done or self._has_room(self._waiting[0])):
            self._running.append(self._waiting.popleft())
        live = [generation for generation in self._running if not generation.done]
        try:
            # When the answers have outgrown the KV cache, only the oldest runs, until it ends and frees its room.
            self._advance(live if self._held_tokens() <= self._cache_tokens else live[:1])
        except Exception as error:
            log.exception("A forward pass failed")
            for generation in self._running:
                generation.fail(error)
        self._running = [generation for generation in self._running if not generation.done]

    def _has_room(self, generation: Generation) -> bool:
        fits = self._held_tokens() + generation.held_tokens <= self._cache_tokens
        return (fits and len(self._running) < ENGINE_MAX_RUNNING) or not self._running

    def _held_tokens(self) -> int:
        return sum(generation.held_tokens for generation in self._running)

    @torch.inference_mode()
    def _advance(self, generations: list[Generation]) -> None:
        batch: list[tuple[Generation, list[Segment]]] = []
        # A long prompt is prefilled in chunks, so that it holds up the answers in progress only briefly.
        prefill_budget = ENGINE_PROMPT_TOKENS_A_STEP
        for generation in generations:
            if prefill_budget or not generation.prefilling:
                segments = generation.segments(self._batcher, self._prefixes, prefill_budget)
                batch.append((generation, segments))
                if generation.prefilling:
                    prefill_budget -= len(segments[0].token_ids)
        if not batch:
            return
        batch.sort(key=lambda entry: entry[0].task.lora.serial)  # puts each adapter's segments side by side
        logits = self._batcher.forward([segment for _, segments in batch for segment in segments])
        row_counts = [len(segments) for _, segments in batch]
        for (generation, _), generation_logits in zip(batch, logits.split(row_counts), strict=True):
            try:
                generation.advance(generation_logits, self._prefixes)
            except Exception as error:  # one tenant's broken adapter must not end the others' answers
                log.exception("A generation failed")
                generation.fail(error)
