"""Episodes on the real OpenEnv server, through a real Tunery server."""

import asyncio
import json
import re
import shlex
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from typer.testing import CliRunner
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support import tiny
from tests.support.browser import Console, chromium
from tests.support.server import eventually
from tunery import APIError, Environment, JobFailedError
from tunery.cli.main import app
from tunery.grading.judges.sessions import OpenEnvSession
from tunery.schemas.calls import SessionCall
from tunery.schemas.environments import MAX_SESSIONS

pytestmark = pytest.mark.services
ROOT = Path(__file__).parents[2]
ROW = {"prompt": "Play", "secret": 4}


@pytest.fixture(scope="module")
def games(openenv_socket):
    """The address of `tests/support/openenv_games.py`."""
    descriptor = openenv_socket.fileno()
    command = [ROOT / "infra/openenv", ROOT / "tests/support/openenv_games.py", str(descriptor)]
    with subprocess.Popen(command, pass_fds=[descriptor]) as process:
        url = f"http://127.0.0.1:{openenv_socket.getsockname()[1]}"
        try:
            httpx.get(f"{url}/sessions", timeout=120).raise_for_status()
            yield url
        finally:
            process.kill()


@pytest.fixture(autouse=True)
def _every_session_is_closed(games):
    yield
    eventually(lambda: open_sessions(games) == 0, 10, "the sessions' end")


@pytest.fixture
def play(tenant, games):
    def play(path, *numbers, row=ROW, answer="", **settings):
        environment = Environment(f"openenv:{games}/{path}", **settings)
        return tenant.sdk.environments.play(environment, [row], calls=guesses(*numbers), answer=answer)

    return play


def open_sessions(games):
    return httpx.get(f"{games}/sessions").json()


def guesses(*numbers):
    return [{"name": "step", "arguments": {"number": number}} for number in numbers]


def said(episode):
    return [turn["content"] for turn in episode.turns]


def test_an_action_is_a_tool_and_the_steps_give_the_reward_and_the_end(play):
    trial = play("guess", 2, 7, 4, 5)
    number = {"type": "integer", "description": "From 1 to 9."}
    parameters = {"type": "object", "properties": {"number": number}, "required": ["number"]}
    assert trial.tools[0]["function"] == {"name": "step", "description": "Guess the number.", "parameters": parameters}
    assert said(trial) == ["Guess.", "", "Higher.", "", "Lower.", "", "Right."]
    assert (trial.score, trial.finish_reason) == (0.5, "stop")
    assert (play("guess", 2, 7, 4, reward="last").score, play("guess").score) == (1, 0)


def test_the_models_text_can_be_the_action(play):
    trial = play("guess", 2, "four", answer=" 4\n", text_action="number")
    assert [turn["role"] for turn in trial.turns] == ["user", *["assistant", "user"] * 3]
    assert said(trial)[2] == "Higher." and said(trial)[4].startswith("Error: number: Input should be a valid integer")
    assert (trial.tools, trial.score, trial.finish_reason) == ([], 0.75, "stop")


def test_mcp_tools_share_their_sessions_state(tenant, games):
    calls = [{"name": "add", "arguments": {"count": count}} for count in (2, "many", 3)] + [{"name": "pay"}]
    trial = tenant.sdk.environments.play(f"openenv:{games.replace('http', 'ws')}/shop/", [ROW], calls=calls)
    task, _, first, _, refused, _, second, _, paid = said(trial)
    assert [tool["function"]["name"] for tool in trial.tools] == ["add", "pay"]
    assert (task, first, second, paid) == ('{"task": "Buy apples."}', '{"apples":2}', '{"apples":5}', "Thank you.")
    assert refused.startswith("Error:") and "integer" in refused and trial.score == 5


def test_an_action_whose_fields_are_named_like_mcps_is_still_a_step(tenant, games):
    calls = [{"name": "step", "arguments": {"type": "dig"}}]
    trial = tenant.sdk.environments.play(f"openenv:{games}/garden", [ROW], calls=calls)
    assert (said(trial)[-1], trial.score) == ("You dig with a spade.", 1)


def test_a_row_sets_up_the_game_and_the_model_reads_only_the_chosen_fields(play):
    row = {"prompt": "Play", "seed": 11, "rules": "Be quick."}
    assert said(play("guess", 3, row=row)) == ['{"hint": "Guess.", "rules": "Be quick."}', "", "Right."]
    assert said(play("guess", row=row, observation_fields=["rules"]))[0] == "Be quick."
    assert said(play("guess", row={"prompt": "Play", "seed": None, "rules": None}))[0] == "Guess."
    rows = [{"prompt": f"Game {number}"} for number in (1, 2, 3, 1)]
    secrets = [said(play("guess", row=row, observation_fields=["metadata"]))[0] for row in rows]
    assert len(set(secrets)) > 1 and secrets[0] == secrets[-1]


def test_a_fault_that_the_model_caused_is_graded_and_any_other_is_left_out(play):
    raised = play("guess", 13, 4)
    assert (said(raised)[2], raised.score) == ("Error: Unlucky.", 1)
    hung_up = play("guess", 2, -1, 4)  # OpenEnv cannot send a validator's error, and ends the session
    assert (hung_up.score, hung_up.error, len(hung_up.turns)) == (-0.25, None, 5)
    slow = play("three", 2, 14, 4, max_seconds=2)
    assert (slow.score, slow.finish_reason, said(slow)[-1]) == (-0.25, "length", "Error: there is no time left.")
    for trial, cause in [
        (play("three", 15), "exceeds limit"),
        (play("three", row=ROW | {"secret": "broken"}), "There is no such game."),
        (play("moved"), "HTTP 307"),
    ]:
        assert trial.score is None and cause in trial.error


def test_each_refusals_advice_works(tenant, games, play):
    with pytest.raises(APIError, match="give it as openenv:") as refused:
        tenant.sdk.environments.play(f"{games}/guess", [ROW])
    assert tenant.sdk.environments.play(refused.value.message.split()[-1], [ROW], calls=guesses(4)).score == 1
    with pytest.raises(APIError, match="Choose from: number"):
        play("guess", text_action="message")
    with pytest.raises(APIError, match="Choose from: metadata, hint, rules"):
        play("guess", observation_fields=["hints"])
    assert play("guess", answer="4", text_action="number", observation_fields=["hint"]).score == 1
    with pytest.raises(APIError, match="Leave it out"):
        play("shop", text_action="count")
    assert play("shop").error is None


def test_only_an_allowed_address_is_called_and_an_endpoints_key_goes_with_it(tenant, games, outside, tmp_path):
    with pytest.raises(APIError, match="operator"):
        tenant.sdk.environments.play(f"openenv:{outside.root}/elsewhere", [ROW])
    with pytest.raises(APIError, match="answered 500"):
        tenant.sdk.environments.play(f"openenv:{games}/private", [ROW])
    tenant.sdk.endpoints.set("games", f"{games}/private", api_key="sk-games")
    (path := tmp_path / "game.json").write_text(json.dumps({"type": "openenv", "endpoint": "games", "reward": "last"}))
    assert tenant.sdk.environments.play(path, [ROW], calls=guesses(1, 4)).score == 1
    assert tenant.sdk.environments.play("openenv:endpoint:games", [ROW], calls=guesses(1, 4)).score == 0.75


def test_an_episode_waits_for_another_client_to_leave(games, play):
    with ThreadPoolExecutor() as pool, connect(f"{games.replace('http', 'ws')}/guess/ws", proxy=None) as other:
        eventually(lambda: open_sessions(games) == 1)
        trial = pool.submit(play, "guess", 4)
        with pytest.raises(TimeoutError):
            trial.result(0.5)
        other.close()
        assert trial.result().score == 1


@pytest.mark.long
def test_a_server_that_stays_full_fails_the_episode_until_its_client_leaves_or_it_has_more_room(games, play):
    with ExitStack() as others:
        for path in ("guess", "three"):
            others.enter_context(connect(f"{games.replace('http', 'ws')}/{path}/ws", proxy=None))
        eventually(lambda: open_sessions(games) == 2)
        assert "Close its other clients, or raise its max_concurrent_envs" in play("guess", 4).error
        assert play("three", 4).score == 1
    assert play("guess", 4).score == 1


def test_a_tenant_at_its_limit_of_sessions_must_wait():
    call = SessionCall(type="reset", service={"type": "openenv", "endpoint": "games"}, data={}, seconds=1)
    counts = Counter(busy=MAX_SESSIONS)
    session = OpenEnvSession(None, counts, SimpleNamespace(tenant_id="busy"))
    assert asyncio.run(session.ask(call)).full
    asyncio.run(session.close())
    assert counts["busy"] == MAX_SESSIONS


def test_only_a_live_attempt_can_open_a_websocket(server, tenant):
    headers = {"Authorization": f"Bearer {tenant.key}"}
    for path, status in [("/internal/attempts/attempt-1/session", 403), ("/v1/models", 200)]:
        with ExitStack() as stack, pytest.raises(InvalidStatus, match=f"HTTP {status}"):
            stack.enter_context(
                connect(server.url.replace("http", "ws") + path, additional_headers=headers, proxy=None)
            )


def test_the_audit_finds_that_steps_can_be_farmed_and_ignores_text_that_the_server_never_reads(tenant, games):
    def findings(path, calls):
        examples = [{"row": 1, "calls": calls, "answer": "Done.", "label": "good"}]
        audit = tenant.sdk.graders.audit(None, [ROW], examples=examples, environment=f"openenv:{games}/{path}")
        return {finding.check for finding in audit.findings}, audit.conclusive

    assert findings("guess", guesses(4)) == (set(), True)
    assert findings("shop", [{"name": "add", "arguments": {"count": 1}}, {"name": "pay"}]) == ({"repeated_calls"}, True)


def test_a_model_learns_on_a_server_with_room_for_three_and_is_evaluated_on_one_with_room_for_one(
    server, tenant, games, tmp_path
):
    entry = tiny.build(tmp_path / "model", head_size=32).model_copy(update={"id": "test/player"})
    server.add_untried(entry)
    opening = [{"role": "user", "content": "Play\n\nGuess."}]
    second = [*opening, {"role": "assistant", "content": "2"}, {"role": "user", "content": "Higher."}]
    lessons = [(opening, {}, "2"), (opening, {}, "2"), (opening, {}, "4"), (second, {}, "4")]
    start = tenant.sdk.adapters.upload(entry.id, tiny.teach_adapter(entry, tmp_path / "start", lessons, 0.26))
    settings = {"text_action": "number", "max_turns": 2}
    job = tenant.sdk.jobs.create(
        model=start.model,
        data=[ROW],
        validation=[ROW],
        environment=Environment(f"openenv:{games}/three", **settings),
        max_completion_tokens=8,
        max_steps=6,
        batch_size=2,
        learning_rate=5e-4,
        seed=1,
    )
    job = tenant.sdk.jobs.wait(job, timeout=200)
    before, *steps = tenant.metrics(job)
    assert (before["full_valid_mean_reward"], steps[-1]["full_valid_mean_reward"]) == (0.75, 1)
    (first,) = tenant.sdk.jobs.rollouts(job, split="validation", step=0)
    assert said(first) == ["Guess.", "2", "Higher.", "4", "Right."]
    assert tenant.sdk.jobs.rescore(job, {"type": "environment"}).changed == 0

    environment = Environment(f"openenv:{games}/guess", **settings)
    models = [start.model, job.fine_tuned_model]
    evaluation = tenant.sdk.evaluations.create(
        models=models, data=[ROW] * 3, environment=environment, max_completion_tokens=8
    )
    assert [result.score.mean for result in tenant.sdk.evaluations.wait(evaluation).results] == [0.75, 1]


@pytest.mark.long
def test_a_session_ends_when_its_runner_is_killed(server, tenant, games):
    environment = Environment(f"openenv:{games}/guess", text_action="number")
    pace = {"max_steps": 10_000, "batch_size": 1, "max_completion_tokens": 16}
    job = tenant.sdk.jobs.create(model="test/long", data=[ROW], environment=environment, **pace)
    eventually(lambda: tenant.metrics(job), 240, "a step")
    (runner,) = server.workloads("tunery.runner train")

    def freeze_in_an_episode():
        runner.resume()
        time.sleep(0.02)
        runner.suspend()
        time.sleep(0.2)
        return open_sessions(games)

    eventually(freeze_in_an_episode)
    runner.kill()
    eventually(lambda: open_sessions(games) == 0, 5)
    tenant.sdk.jobs.cancel(job)


@pytest.mark.long
def test_a_long_observation_fits_with_fewer_fields_and_episodes_played_one_by_one_differ(tenant, games):
    def train(**settings):
        environment = Environment(f"openenv:{games}/guess", text_action="number", max_turns=1, **settings)
        rows = [ROW | {"rules": "Be quick. " * 30}]
        pace = {"max_steps": 6, "batch_size": 4, "group_size": 4, "max_completion_tokens": 8, "seed": 1}
        return tenant.sdk.jobs.wait(
            tenant.sdk.jobs.create(model="test/tiny", data=rows, environment=environment, **pace)
        )

    with pytest.raises(JobFailedError, match="Name fewer observation_fields"):
        train()
    rollouts = tenant.sdk.jobs.rollouts(train(observation_fields=["hint"]), step=1)
    assert len({rollout.answer for rollout in rollouts}) > 12


def test_the_manuals_commands_play_the_game(server, tenant, games, tmp_path, monkeypatch):
    section = (ROOT / "docs/agents.md").read_text().partition("## Using an OpenEnv server")[2].partition("\n## ")[0]
    monkeypatch.chdir(tmp_path)
    printed = ""
    for line in re.findall(r"^(?:echo|tunery) .*", section.replace("http://localhost:8001", f"{games}/guess"), re.M):
        if line.startswith("echo"):
            subprocess.run(line, shell=True, check=True)
        else:
            variables = {"TUNERY_BASE_URL": server.url, "TUNERY_API_KEY": tenant.key}
            printed += CliRunner().invoke(app, shlex.split(line)[1:], env=variables).output
    assert re.findall("Reward: (.*)", printed) == ["0.750", "1.000"]


@pytest.mark.long
def test_the_console_audits_and_starts_a_job_on_the_server(server, tenant, games, tmp_path):
    (path := tmp_path / "rows.csv").write_text("prompt,secret\nPlay,4\n")
    with chromium() as browser, browser.new_context() as context:
        console = Console(context, server.url)
        console.sign_in(tenant.key)
        console.open("jobs/new", "New job")
        console.fill(
            {"Start from": "test/long", "Steps": "1", "Longest answer, in tokens": "4", "Grader": "environment"}
        )
        console.fill({"Environment": "openenv", "OpenEnv server": f"{games}/three", "Text action": "message"})
        console.field("Upload training data").set_input_files(path)
        console.shows("Play")
        console.click("Audit the grader")
        console.shows("Text action: the text cannot go in 'message'. Choose from: number")
        console.fill({"Text action": "number"})
        console.fits()
        console.page.screenshot(path=tmp_path / "form.png", full_page=True)
        console.click("Start the job")
        console.shows("succeeded")
    assert console.faults == []


@pytest.mark.long
def test_an_audit_that_asks_for_examples_with_calls_takes_them_with_no_answer(tenant, games):
    def advice(*examples):
        audit = tenant.sdk.graders.audit(None, [ROW], examples=examples, environment=f"openenv:{games}/guess")
        return " ".join(finding.message for finding in audit.findings)

    assert "Give examples marked good, with their calls" in advice()
    assert advice({"row": 1, "calls": guesses(4), "label": "good"}) == ""
