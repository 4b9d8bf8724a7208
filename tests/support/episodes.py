"""Stages episodes: a pool that says what the test wants, and an environment whose timing the test decides."""

import json
from concurrent.futures import Future
from contextlib import closing
from types import SimpleNamespace

from tests.support import desk
from tunery.datasets.rows import Row
from tunery.engine.tokens import SamplingParams
from tunery.environments.types import Environment, Response
from tunery.runner.rollouts.episodes import EpisodeSampler
from tunery.runner.rollouts.sampler import PoolSampler
from tunery.schemas import pool_operations as wire
from tunery.schemas.environments import STEP_TOOL, Description, Limits


def play_turns(model, environment, turns, max_tokens, thinking=False):
    """Play an episode in which the model writes these tokens, each turn with newer weights.

    Return its sample, its answer, and each turn's prompt.
    """
    prompts = []

    def sample(request):
        (prompt,) = request.prompts
        ids = turns[len(prompts)][: prompt.max_tokens]
        prompts.append(prompt.token_ids)
        reason = "stop" if ids[-1] in model.end_ids else "length"
        answer = Future()
        answer.set_result(
            wire.Answer(token_ids=ids, logprobs=[-0.5] * len(ids), finish_reason=reason, version=len(prompts))
        )
        return [answer]

    sampler = PoolSampler(SimpleNamespace(sample=sample), model, 10**6)
    with closing(EpisodeSampler(model, sampler, thinking, environment)) as episodes:
        (future,) = episodes.start([Row(1, json.dumps(desk.ITEM))], 1, SamplingParams(max_tokens))
        return *future.result(), prompts


class Game(Environment):
    """Takes the model's text as its action. `on_request` is given each request's action and row, and may block."""

    text_action = "text"
    description = Description(tools=[{"type": "function", "function": {"name": STEP_TOOL}}])
    tools = ()

    def __init__(self, on_request=lambda action, item: None, episodes_at_once=256, max_turns=2):
        super().__init__(Limits(max_turns=max_turns))
        self.episodes_at_once = episodes_at_once
        self._on_request = on_request
        self._items = {}

    def describe(self):
        return Response(self.description.model_dump_json())

    def send(self, request, seconds):
        item = self._items.setdefault(request["episode"], request.get("item"))
        return self._on_request(request["action"], item) or Response('{"result": "Go on."}')
