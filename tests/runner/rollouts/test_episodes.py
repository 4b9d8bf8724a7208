"""The tokens of an episode, with a sampler that says what the test wants."""

import json
from concurrent.futures import wait
from contextlib import closing
from dataclasses import replace
from threading import Event

import pytest

from tests.support import desk, tiny
from tests.support.episodes import Game, play_turns
from tests.support.replica import Replica
from tunery.datasets.rows import Row
from tunery.engine.model import load_model
from tunery.engine.tokens import SamplingParams
from tunery.environments.backends import open_environment
from tunery.graders.sandbox.local import LocalSandboxes
from tunery.graders.types import Host
from tunery.learner.steps.recipes import group_advantages
from tunery.runner.rollouts.episodes import EpisodeSampler
from tunery.runner.rollouts.sampler import PoolSampler
from tunery.runner.training.external import episode_rollouts
from tunery.schemas.environments import PythonEnvironment
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.trainers import ScoredEpisode


@pytest.fixture(scope="module")
def model(tiny_entry):
    return load_model(tiny_entry.model_copy(update={"chat_template": tiny.TOOL_TEMPLATE, "context_length": 1024}))


def played(model, tmp_path, turns, tokens=200):
    host = Host(LocalSandboxes(tmp_path), 5, None)
    with open_environment(PythonEnvironment(**desk.python()), host) as environment:
        return play_turns(model, environment, turns, tokens)


def test_only_sampled_tokens_are_trained_on_and_none_is_encoded_again(model, tmp_path):
    encode = model.tokenizer.encode
    half_a_character = encode("é")[:1]  # its text would not give it back
    turns = [[*half_a_character, *encode(desk.written(2)), tiny.SECOND_END], [*encode("ok"), tiny.END]]
    sample, answer, prompts = played(model, tmp_path, turns)
    between = encode("<|start|>tool\n3<|end|><|start|>assistant\n")
    rollout = sample.rollout(0, 1)
    assert prompts[1] == prompts[0] + turns[0] + between
    assert rollout.token_ids == prompts[1] + turns[1]
    assert [n for n, own in zip(rollout.token_ids, rollout.sampled, strict=True) if own] == turns[0] + turns[1]
    assert [value == -0.5 for value in rollout.logprobs] == rollout.sampled
    assert (answer.text, answer.environment_reward, rollout.truncated) == ("ok", 1.1, False)
    assert sample.version == 1  # the first turn's


@pytest.mark.parametrize(("context", "tokens", "turns", "kept"), [(1024, 150, 3, 150), (460, 150, 2, 124)])
def test_an_episode_ends_at_its_limit_of_tokens_or_of_context(model, tmp_path, context, tokens, turns, kept):
    model = replace(model, entry=model.entry.model_copy(update={"context_length": context}))
    turn = [*model.tokenizer.encode(desk.written(1)), tiny.END]
    sample, answer, prompts = played(model, tmp_path, [turn] * 8, tokens)
    assert (len(prompts), len(sample.tokens), sample.truncated, answer.finish_reason) == (turns, kept, True, "length")
    assert len(sample.rollout(0, 1).token_ids) <= context


def test_outside_turns_join_while_they_extend_each_other_and_share_one_advantage():
    def turn(prompt, said, step):
        return {"prompt_token_ids": prompt, "token_ids": said, "logprobs": [-1] * len(said), "trainer_step": step}

    turns = [turn([1], [2], 5), turn([1, 2, 3], [4], 4), turn([1, 9], [5], 5)]
    joined, apart = episode_rollouts(ScoredEpisode(reward=1, turns=turns), 5)
    assert (joined.token_ids, joined.sampled, joined.logprobs) == ([1, 2, 3, 4], [False, True] * 2, [0, -1] * 2)
    assert (apart.token_ids, apart.sampled, apart.policy_version) == ([1, 9, 5], [False, False, True], 4)
    other = episode_rollouts(ScoredEpisode(reward=0, turns=turns[:1]), 5)
    assert group_advantages([joined, apart, *other], Hyperparameters(), scaled=False) == [0.5, 0.5, -0.5]


def test_a_step_has_the_same_episodes_whichever_calls_are_slow(model, tmp_path):
    rows = [Row(number, json.dumps(desk.ITEM | {"number": number})) for number in range(3)]
    # The random model ends a turn at one token in four, so that episodes have several.
    model = replace(model, end_ids=model.end_ids | frozenset(range(0, 300, 4)))

    def play(client, slow_row, episodes_at_once, seed=7):
        gate = Event()

        def on_request(action, item):
            if action == "call" and item["number"] == slow_row:
                gate.wait()

        game = Game(on_request, episodes_at_once, max_turns=3)
        with closing(EpisodeSampler(model, PoolSampler(client, model, 10**4), False, game)) as episodes:
            futures = episodes.start(rows, 3, SamplingParams(40, seed=seed))
            wait([future for place, future in enumerate(futures) if place // 3 != slow_row])
            gate.set()
            samples = [future.result()[0] for future in futures]
        return [(tuple(token.id for token in each.tokens), tuple(each.tool_results)) for each in samples]

    with closing(Replica(model, tmp_path)) as replica:
        client = replica.adapter("job")
        together = play(client, None, 9)
        assert together == play(client, 0, 9) == play(client, 2, 9) == play(client, None, 1)
        assert together != play(client, None, 9, seed=8)
    assert len(set(together)) == 9 and any(len(results) == 2 for _, results in together)
