"""Plays episodes, a turn of each at a time, so that whoever speaks for the model can batch them."""

import json
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json

from tunery.answers import CALL
from tunery.environments import MAX_RESULT_CHARACTERS
from tunery.environments.hosts import Environment, Response
from tunery.graders.python import LOAD_SECONDS
from tunery.graders.types import Answer, Reply
from tunery.schemas.base import explain
from tunery.schemas.environments import MAX_CALLS_IN_A_TURN
from tunery.schemas.hyperparameters import MAX_SCORE
from tunery.schemas.tools import FunctionCall

MALFORMED = 'Error: the call is not valid. Write it as {"name": "...", "arguments": {...}}.'
MAX_PRINTED_CHARACTERS = 4096


@dataclass(frozen=True)
class Said:
    """One of the model's turns."""

    content: str = ""
    calls: Sequence[FunctionCall] = ()
    reasoning: str = ""
    cut_off: bool = False


class _Returned(BaseModel):
    result: Any = None
    error: Any = None
    reward: float | None = Field(None, ge=-MAX_SCORE, le=MAX_SCORE)


@dataclass(eq=False)
class Episode:
    """Episodes with one `item` and `seed` start from the same state."""

    item: dict[str, Any]
    seed: int = 0
    id: str = field(default_factory=lambda: f"episode-{secrets.token_hex(12)}")
    turns: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None
    failure: Reply | None = None
    reward: float | None = None
    seconds: float = 0
    calls: int = 0
    printed: str = ""

    def answer(self, token_ids: Sequence[int] = ()) -> Answer:
        last: dict[str, Any] = next((turn for turn in reversed(self.turns) if turn["role"] == "assistant"), {})
        said = last.get("content", ""), self.finish_reason or "stop", last.get("reasoning", "")
        return Answer(*said, token_ids, self.turns, self.reward, self.printed, self.failure)

    def fail(self, error: str, left_out: bool) -> None:
        kind: Any = "model_grader_server_error" if left_out else "other_error"
        self.failure = self.failure or Reply(error=error, error_kind=kind)


Played = TypeVar("Played", bound=Episode)


def play(
    environment: Environment,
    episodes: Sequence[Played],
    speak: Callable[[Sequence[Played]], Sequence[Said | None]],
    on_progress: Callable[[], None] = lambda: None,
) -> None:
    """`speak` gives each episode's next turn, or None where there is no room for one. Each gets a first turn."""
    rules = _Rules(environment, on_progress)
    environment.each(partial(rules.reset, episode) for episode in episodes)
    while going := [episode for episode in episodes if not episode.finish_reason]:
        environment.each(partial(rules.take, *pair) for pair in zip(going, speak(going), strict=True))
    environment.each(partial(rules.finish, episode) for episode in episodes)


@dataclass(frozen=True)
class _Rules:
    environment: Environment
    on_progress: Callable[[], None]

    def reset(self, episode: Episode) -> None:
        if error := self._send(episode, "reset", item=episode.item, seed=episode.seed)[0].error:
            episode.fail(f"The environment's reset failed:\n{error}", left_out=True)

    def take(self, episode: Episode, said: Said | None) -> None:
        if not said:
            episode.finish_reason = "length"
            return
        calls = [
            {"id": f"call{number:05}", "type": "function", "function": call.model_dump()}
            for number, call in enumerate(said.calls, episode.calls)
        ]
        optional = {"reasoning": said.reasoning, "tool_calls": calls}
        episode.turns.append({"role": "assistant", "content": said.content} | {k: v for k, v in optional.items() if v})
        if said.cut_off or episode.failure or not (calls or CALL in said.content):
            episode.finish_reason = "length" if said.cut_off else "stop"
            return
        # A call that cannot be read has stayed in the content.
        for place, call in enumerate([*said.calls, *[None] * (CALL in said.content)]):
            result = self._result(episode, place, call) if call else MALFORMED
            episode.turns.append({"role": "tool", "tool_call_id": f"call{episode.calls:05}", "content": result})
            episode.calls += 1
        limits, spoken = self.environment.limits, sum(turn["role"] == "assistant" for turn in episode.turns)
        if episode.failure or spoken >= limits.max_turns or episode.seconds >= limits.max_seconds:
            episode.finish_reason = "length"

    def finish(self, episode: Episode) -> None:
        response, returned = self._send(episode, "finish", sample=episode.answer().sample, item=episode.item)
        episode.reward = returned.reward
        if response.error and self.environment.description.reward:
            episode.fail(f"The environment's reward failed:\n{response.error}", response.cause == "outage")

    def _result(self, episode: Episode, place: int, call: FunctionCall) -> str:
        names, limit = [tool.function.name for tool in self.environment.description.tools], self.environment.limits
        if call.name not in names:
            return f"Error: there is no such tool. There are: {', '.join(names)}."
        if place >= MAX_CALLS_IN_A_TURN:
            return f"Error: a turn may make {MAX_CALLS_IN_A_TURN} calls."
        if not isinstance(arguments := _parsed(call.arguments), dict):
            return MALFORMED
        if (left := limit.max_seconds - episode.seconds) > 0 and not episode.failure:
            response, returned = self._send(
                episode, "call", left, number=episode.calls, name=call.name, arguments=arguments
            )
            if response.cause == "outage" and response.error:
                episode.fail(f"The environment failed:\n{response.error}", left_out=True)
            if response.cause != "timeout":
                return _cut(f"Error: {response.error}" if response.error else _text(returned.result))
        episode.seconds = limit.max_seconds
        return "Error: there is no time left."

    def _send(
        self, episode: Episode, action: str, seconds: float = LOAD_SECONDS, **fields: object
    ) -> tuple[Response, _Returned]:
        self.on_progress()
        response = self.environment.send({"action": action, "episode": episode.id, **fields}, seconds)
        episode.seconds += response.seconds * (action == "call")
        episode.printed = (episode.printed + response.printed)[:MAX_PRINTED_CHARACTERS]
        try:
            returned = _Returned() if response.error else _Returned.model_validate_json(response.text or "{}")
        except ValidationError as error:
            returned = _Returned(error=f"Its reply cannot be used: {explain(error.errors())}")
        return replace(response, error=_text(returned.error), cause="code") if returned.error else response, returned


def _parsed(arguments: str) -> object:
    try:
        return from_json(arguments, allow_inf_nan=False)
    except ValueError:
        return None


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cut(text: str) -> str:
    return text if len(text) <= MAX_RESULT_CHARACTERS else f"{text[:MAX_RESULT_CHARACTERS]}\n[cut]"
