"""An environment that runs on an OpenEnv server. Each episode has its own session, from its reset to its finish."""

import json
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from pydantic import ValidationError

from tunery.environments.openenv import messages
from tunery.environments.openenv.messages import Schemas, ServerMessage
from tunery.environments.types import Environment, Request, Response
from tunery.graders.python import LOAD_SECONDS
from tunery.graders.types import Host, Session
from tunery.schemas.base import explain
from tunery.schemas.calls import SessionCall, SessionCallType
from tunery.schemas.environments import OpenEnvEnvironment

# How long the server may have no room for a session before episodes are left out.
FULL_SECONDS = 60.0
FULL = "The OpenEnv server has no room for a session. Close its other clients, or raise its max_concurrent_envs."
# The episodes of each open environment, by its host's `open_session`. A job's tasks may compete for one server.
_episodes_by_host: WeakKeyDictionary[object, list[dict[str, "_Episode"]]] = WeakKeyDictionary()


@dataclass
class _Episode:
    session: Session
    rewards: list[float] = field(default_factory=list)


class OpenEnvServer(Environment):
    """Sends an episode's `reset` and `call` requests as OpenEnv's resets and steps, and keeps the steps' rewards."""

    def __init__(self, definition: OpenEnvEnvironment, host: Host) -> None:
        super().__init__(definition)
        self.text_action = definition.text_action
        self.episodes_at_once = definition.max_sessions
        self._definition = definition
        self._host = host
        self._episodes: dict[str, _Episode] = {}
        self._hosts_episodes = _episodes_by_host.setdefault(host.open_session, [])
        self._hosts_episodes.append(self._episodes)
        self._has_mcp_tools = False
        self._full_since: float | None = None

    @cached_property
    def tools(self) -> list[dict[str, Any]]:
        """The tools that the model is shown. It has none if its text is the action."""
        return [] if self.text_action else super().tools

    def describe(self) -> Response:
        response = self._start("describe", "schema", {})
        self._end("describe")
        if response.error:
            return response
        try:
            schemas = Schemas.model_validate_json(response.text)
            if problem := _unknown_field(self._definition, schemas):
                return Response(error=problem)
            if self.text_action or not schemas.takes_mcp_actions:
                return _described([messages.step_tool(schemas.action)])
            return self._describe_mcp_tools()
        except ValidationError as error:
            return _not_openenv(error)

    def send(self, request: Request, seconds: float) -> Response:
        episode_id = request["episode"]
        try:
            if request["action"] == "reset":
                return self._reset(episode_id, request["item"], request["seed"])
            if request["action"] == "call":
                return self._step(self._episodes[episode_id], request["name"], request["arguments"], seconds)
        except ValidationError as error:
            self._end(episode_id)
            return _not_openenv(error)
        rewards = self._end(episode_id)
        counted = rewards[-1:] if self._definition.reward == "last" else rewards
        return Response(json.dumps({"reward": sum(counted)}))

    def close(self) -> None:
        with ThreadPoolExecutor(self.episodes_at_once) as pool:
            list(pool.map(self._end, list(self._episodes)))

    def _describe_mcp_tools(self) -> Response:
        response = self._start("describe", "step", {"type": "list_tools"})
        self._end("describe")
        if response.error:
            return response
        message = ServerMessage.model_validate_json(response.text)
        if tools := messages.mcp_tools(message.data.observation):
            self._has_mcp_tools = True
            return _described(tools)
        return Response(error=f"The OpenEnv server lists no tools. {message.error or ''}".strip())

    def _reset(self, episode_id: str, item: dict[str, Any], seed: int) -> Response:
        # Outside training every episode has the seed 0, so the row itself must tell one game from another.
        row_seed = zlib.crc32(json.dumps(item, sort_keys=True).encode())
        # A table fills a row's missing fields with nulls, which must not replace the seed or the reset's defaults.
        given = {name: value for name, value in item.items() if value is not None}
        response = self._start(episode_id, "reset", {"seed": (seed + row_seed) % 2**31, **given})
        if response.error:
            return response
        message = ServerMessage.model_validate_json(response.text)
        if message.error:
            self._end(episode_id)
            return Response(error=message.error)
        text = messages.observation_text(message.data.observation, self._definition.observation_fields)
        return Response(observation=text)

    def _step(self, episode: _Episode, name: str, arguments: dict[str, Any], seconds: float) -> Response:
        action = {"type": "call_tool", "tool_name": name, "arguments": arguments} if self._has_mcp_tools else arguments
        response = self._ask(episode.session, "step", action, seconds)
        if response.error:
            return response
        message = ServerMessage.model_validate_json(response.text)
        if message.error:
            # The server ends a session over some invalid actions. That is the model's doing, so it is not an outage.
            ended = message.data.code == "SESSION_ERROR"
            return Response(error=message.error, seconds=response.seconds, done=ended)
        if message.data.reward is not None:
            episode.rewards.append(message.data.reward)
        if self._has_mcp_tools:
            text = messages.mcp_result_text(message.data.observation)
        else:
            text = messages.observation_text(message.data.observation, self._definition.observation_fields)
        return Response(json.dumps({"result": text}), seconds=response.seconds, done=message.data.done)

    def _start(self, episode_id: str, call_type: SessionCallType, data: dict[str, Any]) -> Response:
        """Open the episode's session with its first call, waiting for room on the server only if no other is open.

        Waiting while holding sessions would never end, since only finishing their episodes makes room. The wait has no
        limit while the job's other environments hold sessions, which they will give up.
        """
        assert self._host.open_session
        pause = 0.01
        while True:
            session = self._host.open_session()
            response = self._ask(session, call_type, data, LOAD_SECONDS)
            if not response.error:
                self._full_since = None
                self._episodes[episode_id] = _Episode(session)
                return response
            session.close()
            if response.cause != "full" or self._episodes:
                return response
            full_since = (None if any(self._hosts_episodes) else self._full_since) or time.monotonic()
            self._full_since = full_since
            if time.monotonic() - full_since > FULL_SECONDS:
                return replace(response, cause="outage")
            pause = min(2 * pause, 1.0)
            time.sleep(pause)

    def _end(self, episode_id: str) -> list[float]:
        """Close the episode's session if it is open, and return its steps' rewards."""
        episode = self._episodes.pop(episode_id, None)
        if not episode:
            return []
        episode.session.close()
        return episode.rewards

    def _ask(self, session: Session, call_type: SessionCallType, data: dict[str, Any], seconds: float) -> Response:
        reply = session.ask(SessionCall(service=self._definition, type=call_type, data=data, seconds=seconds))
        if reply.full:
            return Response(error=reply.error or FULL, cause="full")
        return Response(reply.text, reply.error, "timeout" if reply.timed_out else "outage", seconds=reply.seconds)


def _described(tools: list[dict[str, Any]]) -> Response:
    return Response(json.dumps({"tools": tools, "reward": True}))


def _not_openenv(error: ValidationError) -> Response:
    return Response(error=f"The server's reply is not OpenEnv's: {explain(error.errors())}", cause="outage")


def _unknown_field(definition: OpenEnvEnvironment, schemas: Schemas) -> str | None:
    """Return a message if the definition names a field that the server does not have, or cannot fill its action."""
    known = [*(schemas.observation.properties | schemas.reset_observation.properties)]
    known = [name for name in known if name not in ("done", "reward")]
    for name in definition.observation_fields or []:
        if name not in known:
            return f"observation_fields: the observation has no field {name!r}. Choose from: {', '.join(known)}."
    if not definition.text_action:
        return None
    if schemas.takes_mcp_actions or len(schemas.action.required) > 1:
        return "text_action: one text cannot fill this server's action. Leave it out, and the model will call tools."
    choices = schemas.action.required or schemas.action.fields
    if definition.text_action not in choices:
        return f"text_action: the text cannot go in {definition.text_action!r}. Choose from: {', '.join(choices)}."
    return None
