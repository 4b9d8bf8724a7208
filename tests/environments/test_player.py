"""Many episodes at once, in an environment whose timing the test decides."""

from concurrent.futures import CancelledError
from contextlib import closing
from threading import Event, Lock, Semaphore

import pytest

from tests.support.episodes import Game
from tunery.environments import player as player_module
from tunery.environments.episodes import Episode, ModelTurn
from tunery.environments.player import Player
from tunery.environments.types import Response


def start(player, name, step=0, next_turn=lambda _: ModelTurn("go")):
    return player.start(Episode({"name": name}), next_turn, lambda episode: episode.model_turns, step)


def test_a_slow_call_holds_up_only_its_own_episode():
    gate = Event()

    def on_request(action, item):
        if (action, item["name"]) == ("call", "slow"):
            gate.wait()

    with closing(Player(Game(on_request, episodes_at_once=2))) as player:
        slow = start(player, "slow")
        assert [future.result() for future in [start(player, number) for number in range(20)]] == [2] * 20
        assert not slow.done()
        gate.set()
        assert slow.result() == 2


@pytest.mark.parametrize("limit", ["episodes", "threads"])
def test_queued_episodes_start_with_the_earliest_step(limit, monkeypatch):
    monkeypatch.setattr(player_module, "_further_threads", Semaphore(0 if limit == "threads" else 8))
    began, gate, order = Event(), Event(), []

    def on_request(action, item):
        if action == "reset":
            order.append(item["name"])
            began.set()
            gate.wait()

    with closing(Player(Game(on_request, episodes_at_once=1 if limit == "episodes" else 8))) as player:
        futures = [start(player, "first", 5)]
        began.wait()
        futures += [start(player, name, step) for name, step in [("d", 4), ("b", 3), ("c", 3), ("a", 2)]]
        gate.set()
        assert [future.result() for future in futures] == [2] * 5
    assert order == ["first", "a", "b", "c", "d"]


def test_episodes_that_find_the_environment_full_wait_and_none_is_lost():
    lock, sessions, refused = Lock(), set(), Event()

    def on_request(action, item):
        if action == "call":
            refused.wait()
        with lock:
            if action == "reset" and len(sessions) == 3:
                refused.set()
                return Response(error="No room.", cause="full")
            (sessions.remove if action == "finish" else sessions.add)(item["name"])
        return None

    with closing(Player(Game(on_request, episodes_at_once=32))) as player:
        futures = [start(player, number, step=number % 9) for number in range(200)]
        assert [future.result() for future in futures] == [2] * 200
    assert not sessions


def test_an_episode_whose_turn_fails_is_finished_and_frees_its_place():
    requests = []
    with closing(Player(Game(lambda action, item: requests.append((action, item["name"])), 1))) as player:
        failed = start(player, "failed", next_turn=lambda _: 1 / 0)
        assert start(player, "next").result() == 2
    assert isinstance(failed.exception(), ZeroDivisionError)
    assert requests[:2] == [("reset", "failed"), ("finish", "failed")]


def test_closing_gives_up_every_episode_without_waiting_for_a_slow_call(monkeypatch):
    monkeypatch.setattr(player_module, "CLOSE_SECONDS", 0)
    called, gate, finished, requests = Event(), Event(), Event(), []

    def on_request(action, item):
        requests.append(action)
        if action == "call":
            called.set()
            gate.wait()
        if action == "finish":
            finished.set()

    player = Player(Game(on_request, episodes_at_once=1))
    futures = [start(player, "running"), start(player, "queued")]
    called.wait()
    player.close()
    assert all(isinstance(future.exception(0), CancelledError) for future in futures)
    gate.set()
    finished.wait()
    assert requests == ["reset", "call", "finish"]
