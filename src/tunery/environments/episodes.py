"""Plays one episode in an environment. `player` plays many at once."""

import json
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json

from tunery.environments import MAX_RESULT_CHARACTERS
from tunery.environments.types import Environment, Response
from tunery.families.formats.chat_format import CALL
from tunery.graders.python import LOAD_SECONDS
from tunery.graders.refusals import cut_output
from tunery.graders.types import Answer, Reply
from tunery.graders.variables import as_text
from tunery.schemas.base import explain
from tunery.schemas.calls import ErrorKind
from tunery.schemas.environments import MAX_CALLS_IN_A_TURN, STEP_TOOL
from tunery.schemas.hyperparameters import MAX_SCORE
from tunery.schemas.messages import ChatMessage
from tunery.schemas.tool_calls import call_id, numbered_calls
from tunery.schemas.tools import FunctionCall

# What the model reads in place of a result when its tool call cannot be parsed.
MALFORMED = "Error: the call is not valid. Write it again in full, with the tool's name and its arguments."
MAX_PRINTED_CHARACTERS = 4096


@dataclass(frozen=True)
class ModelTurn:
    """One of the model's turns: its text, its tool calls, and whether the limit on tokens cut it off."""

    content: str = ""
    calls: Sequence[FunctionCall] = ()
    reasoning: str = ""
    cut_off: bool = False


class _Returned(BaseModel):
    """The JSON that an environment replies with."""

    result: Any = None
    error: Any = None
    reward: float | None = Field(None, ge=-MAX_SCORE, le=MAX_SCORE)


@dataclass(eq=False)
class Episode:
    """One conversation in an environment. Episodes with the same `item` (dataset row) and `seed` start alike."""

    item: dict[str, Any]
    seed: int = 0
    id: str = field(default_factory=lambda: f"episode-{secrets.token_hex(12)}")
    turns: list[dict[str, Any]] = field(default_factory=list)  # the messages after the prompt
    finish_reason: str | None = None  # None while the episode is running
    failure: Reply | None = None
    reward: float | None = None
    seconds: float = 0  # spent in tool calls
    calls: int = 0
    printed: str = ""
    is_done: bool = False  # whether the environment has ended it

    @property
    def model_turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.turns)

    def conversation(self, prompt: Sequence[ChatMessage]) -> list[ChatMessage]:
        """Return the prompt and the turns so far.

        The observation that a reset gave joins the user's last message, as some templates refuse two in a row.
        """
        turns = [ChatMessage.model_validate(turn) for turn in self.turns]
        if turns and turns[0].role == prompt[-1].role == "user":
            joined = ChatMessage(role="user", content=f"{prompt[-1].content}\n\n{turns[0].content}")
            return [*prompt[:-1], joined, *turns[1:]]
        return [*prompt, *turns]

    def answer(self, token_ids: Sequence[int] = ()) -> Answer:
        """Return the episode as an answer for a grader."""
        last: dict[str, Any] = next((turn for turn in reversed(self.turns) if turn["role"] == "assistant"), {})
        return Answer(
            last.get("content", ""),
            self.finish_reason or "stop",
            last.get("reasoning", ""),
            token_ids,
            self.turns,
            self.reward,
            self.printed,
            self.failure,
        )

    def fail(self, error: str, left_out: bool) -> None:
        """Record the episode's first failure. If `left_out`, the model is not to blame and there is no score."""
        # `Reply.score` leaves an answer out of training by this kind of error, which is named for a judge's outage.
        kind: ErrorKind = "model_grader_server_error" if left_out else "other_error"
        self.failure = self.failure or Reply(error=error, error_kind=kind)


AnyEpisode = TypeVar("AnyEpisode", bound=Episode)


def play(
    environment: Environment,
    episode: AnyEpisode,
    next_turn: Callable[[AnyEpisode], ModelTurn | None],
    on_progress: Callable[[], None] = lambda: None,
) -> bool:
    """Play the episode to its end, updating it in place. Return False if it must wait for other episodes to finish.

    `next_turn` returns the model's next turn, or None if there is no room for another. The episode gets a first turn
    even if its reset failed.
    """
    steps = _Steps(environment, on_progress)
    if not steps.reset(episode):
        return False
    try:
        while not episode.finish_reason:
            steps.take_turn(episode, next_turn(episode))
    finally:  # an episode that is given up must free its state in the environment too
        steps.finish(episode)
    return True


@dataclass(frozen=True)
class _Steps:
    """The steps of an episode: one reset, any number of turns, and one finish."""

    environment: Environment
    on_progress: Callable[[], None]

    def reset(self, episode: Episode) -> bool:
        """Start the episode in the environment. Return False if that has no room for it."""
        response, _ = self._send(episode, "reset", item=episode.item, seed=episode.seed)
        if response.cause == "full":
            return False
        if response.error:
            episode.fail(f"The environment's reset failed:\n{response.error}", left_out=True)
        elif response.observation:
            episode.turns.append({"role": "user", "content": _truncated(response.observation)})
        return True

    def take_turn(self, episode: Episode, turn: ModelTurn | None) -> None:
        """Add the model's turn and the results of its tool calls to the episode, and end the episode if it is over."""
        if not turn:
            episode.finish_reason = "length"
            return
        message: dict[str, Any] = {"role": "assistant", "content": turn.content}
        if turn.reasoning:
            message["reasoning"] = turn.reasoning
        if turn.calls:
            message["tool_calls"] = numbered_calls(turn.calls, episode.calls)
        episode.turns.append(message)
        calls: list[FunctionCall | None] = list(turn.calls)
        if CALL in turn.content:  # a call that could not be parsed has stayed in the content
            calls.append(None)
        text_action = self.environment.text_action
        if turn.cut_off or episode.failure or not (calls or text_action):
            episode.finish_reason = "length" if turn.cut_off else "stop"
            return
        if text_action:
            self._act_with_text(episode, {text_action: turn.content.strip()})
            return
        for index, call in enumerate(calls):
            result = self._call_tool(episode, index, call) if call else MALFORMED
            episode.turns.append({"role": "tool", "tool_call_id": call_id(episode.calls), "content": result})
            episode.calls += 1
        limits = self.environment.limits
        if episode.is_done:
            episode.finish_reason = "stop"
        elif episode.failure or episode.model_turns >= limits.max_turns or episode.seconds >= limits.max_seconds:
            episode.finish_reason = "length"

    def finish(self, episode: Episode) -> None:
        """Tell the environment that the episode is over, and record the reward that it gives."""
        response, returned = self._send(episode, "finish", sample=episode.answer().sample, item=episode.item)
        episode.reward = returned.reward
        if response.error and self.environment.description.reward:
            episode.fail(f"The environment's reward failed:\n{response.error}", response.cause == "outage")

    def _act_with_text(self, episode: Episode, action: dict[str, str]) -> None:
        """Take the step that the model's text stands for, and add the observation as the user's next message."""
        observation = self._call_tool(episode, 0, FunctionCall(name=STEP_TOOL, arguments=json.dumps(action)))
        episode.turns.append({"role": "user", "content": observation})
        limits = self.environment.limits
        # The model has no other way to end such an episode, so using all its turns does not count as being cut off.
        if episode.is_done or episode.model_turns >= limits.max_turns:
            episode.finish_reason = "stop"
        elif episode.failure or episode.seconds >= limits.max_seconds:
            episode.finish_reason = "length"

    def _call_tool(self, episode: Episode, index: int, call: FunctionCall) -> str:
        """Make a turn's call number `index`, and return what the model will read: the tool's result or an error."""
        names = [tool.function.name for tool in self.environment.description.tools]
        if call.name not in names:
            return f"Error: there is no such tool. There are: {', '.join(names)}."
        if episode.is_done:
            return "Error: the episode is over."
        if index >= MAX_CALLS_IN_A_TURN:
            return f"Error: a turn may make {MAX_CALLS_IN_A_TURN} calls."
        try:
            arguments = from_json(call.arguments, allow_inf_nan=False)
        except ValueError:
            return MALFORMED
        if not isinstance(arguments, dict):
            return MALFORMED
        max_seconds = self.environment.limits.max_seconds
        seconds_left = max_seconds - episode.seconds
        if seconds_left > 0 and not episode.failure:
            response, returned = self._send(
                episode, "call", seconds_left, number=episode.calls, name=call.name, arguments=arguments
            )
            episode.is_done = response.done
            if response.cause in ("outage", "full") and response.error:
                episode.fail(f"The environment failed:\n{response.error}", left_out=True)
            if response.cause != "timeout":
                return _truncated(f"Error: {response.error}" if response.error else as_text(returned.result))
        episode.seconds = max_seconds
        return "Error: there is no time left."

    def _send(
        self, episode: Episode, action: str, seconds: float = LOAD_SECONDS, **fields: object
    ) -> tuple[Response, _Returned]:
        """Send one request, and return the response with its parsed JSON. An error in the JSON goes in the response."""
        self.on_progress()
        response = self.environment.send({"action": action, "episode": episode.id, **fields}, seconds)
        if action == "call":
            episode.seconds += response.seconds
        episode.printed = cut_output(episode.printed + response.printed, MAX_PRINTED_CHARACTERS)
        try:
            returned = _Returned() if response.error else _Returned.model_validate_json(response.text or "{}")
        except ValidationError as error:
            returned = _Returned(error=f"Its reply cannot be used: {explain(error.errors())}")
        if returned.error:
            response = replace(response, error=as_text(returned.error), cause="code")
        return response, returned


def _truncated(text: str) -> str:
    return text if len(text) <= MAX_RESULT_CHARACTERS else f"{text[:MAX_RESULT_CHARACTERS]}\n[cut]"
