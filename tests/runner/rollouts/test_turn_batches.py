"""How episodes' turns are gathered into requests."""

from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.support.server import eventually
from tunery.runner.rollouts import turn_batches
from tunery.runner.rollouts.sampler import PoolSampler, TurnPrompt
from tunery.runner.rollouts.turn_batches import TurnBatcher
from tunery.schemas import pool_operations as wire


def batcher_on(sample):
    model = SimpleNamespace(tokenizer=SimpleNamespace(decode=str))
    return closing(TurnBatcher(PoolSampler(SimpleNamespace(sample=sample), model, 1000)))


def test_turns_that_are_ready_together_make_one_request_for_each_step_and_end_one_by_one(monkeypatch):
    monkeypatch.setattr(turn_batches, "QUIET_SECONDS", 3600)
    monkeypatch.setattr(turn_batches, "GATHER_SECONDS", 3600)
    requests, answers = [], {}

    def sample(request):
        answers.update({prompt.seed: Future() for prompt in request.prompts})
        requests.append((request.step, {(prompt.seed, prompt.max_tokens) for prompt in request.prompts}))
        return [answers[prompt.seed] for prompt in request.prompts]

    with ThreadPoolExecutor(4) as threads, batcher_on(sample) as batcher:
        turns = [threads.submit(batcher.sample, TurnPrompt([1], 5 + n, n), 1.0, 2 - n % 2) for n in range(4)]
        eventually(lambda: len(batcher._ready) == 4)
        monkeypatch.setattr(turn_batches, "GATHER_SECONDS", 0)
        with batcher._changed:
            batcher._changed.notify()
        eventually(lambda: len(requests) == 2)
        answers[2].set_result(wire.Answer(token_ids=[9], logprobs=[0], finish_reason="stop", version=4))
        assert turns.pop(2).result().version == 4
    assert requests == [(1, {(1, 6), (3, 8)}), (2, {(0, 5), (2, 7)})]
    assert all(isinstance(turn.exception(), CancelledError) for turn in turns)


def test_a_request_that_cannot_be_sent_fails_its_turns_and_later_ones_are_still_tried():
    with batcher_on(lambda _: 1 / 0) as batcher:
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                batcher.sample(TurnPrompt([1], 1, 0), 1.0, 1)
