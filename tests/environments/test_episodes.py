"""Episodes in the real sandbox, with the test speaking for the model."""

import json
import zipfile
from contextlib import ExitStack, closing

import pytest

from tests.support import desk
from tunery.environments.backends import open_environment
from tunery.environments.episodes import MALFORMED, Episode, ModelTurn
from tunery.environments.player import Player
from tunery.graders.sandbox.local import LocalSandboxes
from tunery.graders.types import Host
from tunery.schemas.base import InvalidInputError
from tunery.schemas.environments import PythonEnvironment
from tunery.schemas.graders import EnvironmentReward, Length
from tunery.schemas.tools import FunctionCall


@pytest.fixture
def opened(tmp_path):
    host = Host(LocalSandboxes(tmp_path, download=lambda _: tmp_path / "bundle.zip"), 5, None)
    with ExitStack() as stack:
        yield lambda definition, *graders: stack.enter_context(
            open_environment(PythonEnvironment(**definition), host, graders)
        )


def call(name, **arguments):
    return ModelTurn(calls=[FunctionCall(name=name, arguments=json.dumps(arguments))])


def run(environment, *scripts, item=desk.ITEM):
    turns = {Episode(item): iter([*script, ModelTurn("done")]) for script in scripts}
    with closing(Player(environment)) as player:
        futures = [player.start(episode, lambda each: next(turns[each]), lambda each: each) for episode in turns]
        return [future.result() for future in futures]


def results(episode):
    return [turn["content"] for turn in episode.turns if turn["role"] == "tool"]


def test_typed_functions_become_tools_and_helpers_do_not(opened):
    (tool,) = opened(desk.python()).tools
    parameters = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    assert tool == {
        "type": "function",
        "function": {"name": "add", "description": "Add to it.", "parameters": parameters},
    }


def test_many_episodes_at_once_each_have_their_own_database(opened):
    environment = opened(desk.python())
    for _ in range(2):
        episodes = run(environment, *([call("add", n=n), call("add", n=1)] for n in range(70)))
        assert [results(each) for each in episodes] == [[str(n + 1), str(n + 2)] for n in range(70)]
        assert [each.reward for each in episodes] == [float(n == 1) for n in range(70)]


def test_a_folders_modules_and_random_numbers_start_afresh_too(opened, tmp_path):
    with zipfile.ZipFile(tmp_path / "bundle.zip", "w") as archive:
        archive.writestr("state.py", "seen = [open(__file__.replace('state.py', 'data.txt')).read()]")
        archive.writestr("data.txt", "first")
    source = "def note(text: str):\n import state, random\n state.seen += text\n return [*state.seen, random.random()]"
    environment = opened({"type": "python", "source": source, "bundle": f"bundle-{'0' * 32}"})
    one, two = (json.loads(results(e)[-1]) for e in run(environment, *([call("note", text=t)] * 2 for t in "ab")))
    assert (one[:3], two[:3], one[3]) == (["first", "a", "a"], ["first", "b", "b"], two[3])


@pytest.mark.parametrize(
    ("said", "result"),
    [
        (ModelTurn('<tool_call>{"name": '), MALFORMED),
        (ModelTurn(calls=[FunctionCall(name="add", arguments="[")]), MALFORMED),
        (call("_tally"), "Error: there is no such tool. There are: add, do."),
        (call("add", n="two"), "Error: n: Input should be a valid integer"),
        (call("add", n=1, m=2), "Error: m: Unexpected keyword argument"),
        (call("do", code="1 / 0"), "Error: ZeroDivisionError: division by zero"),
        (call("do", code="open('/etc/passwd')"), "Error: PermissionError"),
        (call("do", code="__import__('os')._exit(1)"), "Error: The environment's process crashed"),
        (call("do", code="'😀' * 10**6"), "😀" * 16_000 + "\n[cut]"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_call_or_a_tools_error_goes_back_to_the_model_and_the_episode_goes_on(opened, said, result):
    environment = opened(desk.python("def do(code: str): return eval(code)"))
    (episode,) = run(environment, [call("add", n=1), said, call("add", n=1)])
    assert results(episode)[1].startswith(result)
    assert (results(episode)[2], episode.reward, episode.finish_reason, episode.failure) == ("3", 1, "stop", None)


def test_a_tool_that_never_ends_costs_only_its_own_episode(opened):
    environment = opened(desk.python("def spin():\n while True: pass", max_seconds=1))
    stuck, other = run(environment, [call("add", n=2), call("spin")], [call("add", n=1)] * 2)
    assert (results(stuck), stuck.finish_reason, stuck.reward) == (["3", "Error: there is no time left."], "length", 1)
    assert (results(other), other.finish_reason) == (["2", "3"], "stop")


def test_turns_and_calls_are_limited(opened):
    (episode,) = run(
        opened(desk.python(max_turns=2)), [ModelTurn(calls=call("add", n=1).calls * 9), *[call("add", n=1)] * 5]
    )
    assert (results(episode)[7:], episode.finish_reason) == (["9", "Error: a turn may make 8 calls.", "10"], "length")


@pytest.mark.parametrize(("missing", "score"), [("start", None), ("goal", 0)])
def test_a_failed_reset_is_left_out_and_a_failed_reward_is_a_graders_error(opened, missing, score):
    (episode,) = run(opened(desk.python()), [], item={k: v for k, v in desk.ITEM.items() if k != missing})
    assert episode.failure.score() == score
    assert 'File "environment.py", line' in episode.failure.error and f"KeyError: '{missing}'" in episode.failure.error


@pytest.mark.parametrize(
    ("source", "problem", "mended"),
    [
        ("x = 1", "defines no tool", "def find(): pass"),
        ("def find(order): pass", "as in `order: str`", "def find(order: str): pass"),
        (
            "def find(): pass\ndef join(*parts): pass",
            "start its name with _",
            "def find(): pass\ndef _join(*parts): pass",
        ),
        ("def find():\n import not_there", "No module named 'not_there'", "def find():\n import json"),
        ("def find(): pass\ndef reset(): pass", r"def reset\(item\)", "def find(): pass\ndef reset(item): pass"),
    ],
)
def test_one_that_cannot_work_is_refused_and_works_once_mended(opened, source, problem, mended):
    with pytest.raises(InvalidInputError, match=problem):
        opened({"type": "python", "source": source})
    (episode,) = run(opened({"type": "python", "source": mended}), [])
    assert not episode.failure


def test_one_with_no_reward_works_once_it_has_one_or_a_grader(opened):
    tool = "def find(): pass\n"
    with pytest.raises(InvalidInputError, match="Add one to it, or give a grader"):
        opened({"type": "python", "source": tool}, EnvironmentReward(type="environment"))
    rewarded = {"type": "python", "source": f"{tool}def reward(sample, item): return 1"}
    assert run(opened(rewarded, EnvironmentReward(type="environment")), [])[0].reward == 1
    assert opened({"type": "python", "source": tool}, Length(type="length", max_words=3)).tools


def test_a_call_succeeds_when_it_is_written_again_as_the_error_says(opened):
    (episode,) = run(
        opened(desk.python()), [ModelTurn('<tool_call>{"name": "add"'), call("plus", n=1), call("add", n=1)]
    )
    assert results(episode) == [MALFORMED, "Error: there is no such tool. There are: add.", "2"]
