"""Gathers the turns of episodes that are ready at about the same time, and sends them to the pool in one request.

Turns in one request share the prefill of their common prefix. The pool itself batches requests that overlap in time.
"""

import itertools
import threading
import time
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from tunery.runner.rollouts.sampler import PoolSampler, Sample, TurnPrompt

# A batch is sent once no turn has joined it for `QUIET_SECONDS`, or `GATHER_SECONDS` after its first.
QUIET_SECONDS = 0.02
GATHER_SECONDS = 0.1


@dataclass(eq=False)
class _Turn:
    prompt: TurnPrompt
    temperature: float
    step: int
    ready_at: float = field(default_factory=time.monotonic)
    future: Future[Sample] = field(default_factory=Future)


class TurnBatcher:
    """Samples turns for any number of threads. A batch has the turns of one step, since it is billed to that step."""

    def __init__(self, sampler: PoolSampler) -> None:
        self._sampler = sampler
        self._changed = threading.Condition()  # it guards all that follows
        self._ready: list[_Turn] = []
        self._sent: set[_Turn] = set()
        self._closed = False
        threading.Thread(target=self._send_batches, name="turn batches", daemon=True).start()

    def sample(self, prompt: TurnPrompt, temperature: float, step: int) -> Sample:
        """Sample one turn, and wait for it."""
        turn = _Turn(prompt, temperature, step)
        with self._changed:
            if self._closed:
                raise CancelledError
            self._ready.append(turn)
            self._changed.notify()
        return turn.future.result()

    def close(self) -> None:
        """Have every call of `sample` raise CancelledError."""
        with self._changed:
            self._closed = True
            for turn in [*self._ready, *self._sent]:
                turn.future.cancel()
            self._changed.notify()

    def _send_batches(self) -> None:
        while turns := self._gather():
            for (step, temperature), together in itertools.groupby(sorted(turns, key=_batch_key), _batch_key):
                batch = list(together)
                try:
                    samples = self._sampler.start_turns([turn.prompt for turn in batch], temperature, step)
                except Exception as error:
                    failed: Future[Sample] = Future()
                    failed.set_exception(error)
                    samples = [failed] * len(batch)
                for turn, sample in zip(batch, samples, strict=True):
                    sample.add_done_callback(partial(self._deliver, turn))

    def _gather(self) -> list[_Turn]:
        """Wait until it is time to send the turns that are ready, and return them. Return none after `close`."""
        with self._changed:
            while not self._closed:
                seconds_left = self._seconds_left() if self._ready else None
                if seconds_left is not None and seconds_left <= 0:
                    turns = self._ready
                    self._ready = []
                    self._sent.update(turns)
                    return turns
                self._changed.wait(seconds_left)
            return []

    def _seconds_left(self) -> float:
        send_at = min(self._ready[-1].ready_at + QUIET_SECONDS, self._ready[0].ready_at + GATHER_SECONDS)
        return send_at - time.monotonic()

    def _deliver(self, turn: _Turn, sample: Future[Sample]) -> None:
        with self._changed:
            self._sent.discard(turn)
        with suppress(InvalidStateError):  # the batcher has been closed
            if error := sample.exception():
                turn.future.set_exception(error)
            else:
                turn.future.set_result(sample.result())


def _batch_key(turn: _Turn) -> tuple[int, float]:
    return turn.step, turn.temperature
