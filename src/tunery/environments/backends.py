"""Opens an environment, which runs either in the sandbox or as a tenant's HTTP service.

Both kinds take the same requests about an episode: `reset`, then a `call` for each use of a tool, then `finish`.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from pydantic import ValidationError

from tunery.graders.python import LOAD_SECONDS
from tunery.graders.remote import CALLS_AT_ONCE
from tunery.graders.types import AnySandbox, Host
from tunery.schemas.base import InvalidInputError, explain
from tunery.schemas.calls import EnvironmentCall
from tunery.schemas.environments import AnyEnvironment, Description, HttpEnvironment, Limits, PythonEnvironment
from tunery.schemas.graders import AnyGrader, EnvironmentReward, singles

EPISODES_IN_A_WORKER = 24  # so that each episode can have two files open within the sandbox's limit
Request = dict[str, Any]


@dataclass(frozen=True)
class Response:
    """An environment's reply as JSON text, or an error with its cause.

    The model's own calls may have caused a `code` error or a `timeout`. Only an `outage` is surely not its doing.
    """

    text: str = ""
    error: str | None = None
    cause: Literal["code", "timeout", "outage"] = "code"
    printed: str = ""
    seconds: float = 0


class Environment(ABC):
    """An environment that is ready to take requests. `open_environment` makes one and sets its `description`."""

    description: Description

    def __init__(self, limits: Limits) -> None:
        self.limits = limits

    @cached_property
    def tools(self) -> list[dict[str, Any]]:
        """The tools, in the form in which serving passes them to a chat template."""
        return [tool.model_dump(exclude_none=True) for tool in self.description.tools]

    @abstractmethod
    def describe(self) -> Response:
        """Ask the environment which tools it has, and whether it gives a reward."""

    @abstractmethod
    def send(self, request: Request, seconds: float) -> Response:
        """Send one request about an episode, and wait at most `seconds` for the response."""

    def run_all(self, actions: Iterable[Callable[[], None]]) -> None:
        """Run actions that send requests, in parallel if this kind of environment allows it."""
        for action in actions:
            action()

    def close(self) -> None:  # noqa: B027
        """Stop the environment's worker processes, if it has any."""


class _Service(Environment):
    """An environment that runs as a tenant's HTTP service."""

    def __init__(self, definition: HttpEnvironment, host: Host) -> None:
        super().__init__(definition)
        self._definition = definition
        self._host = host

    def describe(self) -> Response:
        return self.send({"action": "describe"}, LOAD_SECONDS)

    def send(self, request: Request, seconds: float) -> Response:
        reply = self._host.call(EnvironmentCall(service=self._definition, body=request, seconds=seconds))
        # A tool call that times out is not an outage, because the model's arguments may have made it slow.
        slow_call = reply.timed_out and request["action"] == "call"
        return Response(reply.text, reply.error, "timeout" if slow_call else "outage", seconds=reply.seconds)

    def run_all(self, actions: Iterable[Callable[[], None]]) -> None:
        with ThreadPoolExecutor(CALLS_AT_ONCE) as pool:
            list(pool.map(lambda action: action(), actions))


@dataclass(eq=False)
class _Worker:
    """A sandbox, which is replaced if it is killed, and the number of episodes that are running in it."""

    sandbox: AnySandbox | None = None
    episodes: int = 0


@dataclass
class _EpisodeState:
    worker: _Worker
    history: list[Request]  # the episode's requests that succeeded
    sandbox: AnySandbox | None = None  # the process that has run `history`


class _Sandboxed(Environment):
    """A Python environment, whose episodes are spread over sandboxed worker processes.

    When a worker is killed, the state of its episodes is lost. Each is restored by replaying its earlier requests.
    """

    def __init__(self, definition: PythonEnvironment, host: Host) -> None:
        super().__init__(definition)
        self._definition = definition
        self._host = host
        self._workers = [_Worker()]
        self._episodes: dict[str, _EpisodeState] = {}

    def describe(self) -> Response:
        return self._start(self._workers[0])

    def send(self, request: Request, seconds: float) -> Response:
        episode_id = request["episode"]
        if episode_id not in self._episodes:
            self._episodes[episode_id] = _EpisodeState(self._reserve_worker(), [])
        episode = self._episodes[episode_id]
        response = self._restore(episode)
        if not response.error:
            response = self._ask(episode.worker, request, seconds)
        if not response.error:
            episode.history.append(request)
        if request["action"] == "finish":
            episode.worker.episodes -= 1
            del self._episodes[episode_id]
        return response

    def close(self) -> None:
        for worker in self._workers:
            if worker.sandbox:
                worker.sandbox.close()

    def _reserve_worker(self) -> _Worker:
        """Count a new episode against the first worker that has room for it, adding a worker if none has."""
        for worker in self._workers:
            if worker.episodes < EPISODES_IN_A_WORKER:
                break
        else:
            worker = _Worker()
            self._workers.append(worker)
        worker.episodes += 1
        return worker

    def _restore(self, episode: _EpisodeState) -> Response:
        """Start the episode's worker if it is not running, and replay the episode's history if the process is new."""
        worker = episode.worker
        response = Response() if worker.sandbox and worker.sandbox.alive else self._start(worker)
        if episode.sandbox is not worker.sandbox:
            episode.sandbox = worker.sandbox
            for request in episode.history:
                if not response.error:
                    response = self._ask(worker, request, self.limits.max_seconds + LOAD_SECONDS)
        return Response(error=response.error, cause="outage")

    def _start(self, worker: _Worker) -> Response:
        """Start a process for the worker and load the source into it. The response describes the environment."""
        worker.sandbox = self._host.sandboxes.start("environment", self._definition.bundle)
        loaded = self._ask(worker, {"source": self._definition.code, "folder": worker.sandbox.readable}, LOAD_SECONDS)
        if loaded.error:
            worker.sandbox.close()
        return loaded

    def _ask(self, worker: _Worker, request: Request, seconds: float) -> Response:
        assert worker.sandbox
        started = time.monotonic()
        reply = worker.sandbox.call(request, seconds)
        elapsed = time.monotonic() - started
        return Response(
            worker.sandbox.text, reply.error, "timeout" if reply.timed_out else "code", reply.output, elapsed
        )


@contextmanager
def open_environment(
    definition: AnyEnvironment | None, host: Host, graders: Iterable[AnyGrader | None] = ()
) -> Iterator[Environment | None]:
    """Open the environment, or yield None if there is no definition.

    Raise InvalidInputError if it cannot load, or if `graders` need a reward that it does not give. Use it only on the
    thread that opened it, because a sandbox dies with the thread that started it.
    """
    if not definition:
        yield None
        return
    with closing(
        _Sandboxed(definition, host) if isinstance(definition, PythonEnvironment) else _Service(definition, host)
    ) as environment:
        described = environment.describe()
        if described.error:
            raise InvalidInputError(f"The environment could not be loaded:\n{described.error}", "environment")
        try:
            environment.description = Description.model_validate_json(described.text)
        except ValidationError as error:
            raise InvalidInputError(f"environment: {explain(error.errors())}", "environment") from None
        if needs_reward(*graders) and not environment.description.reward:
            raise InvalidInputError("The environment has no reward. Add one to it, or give a grader.", "grader")
        yield environment


def needs_reward(*graders: AnyGrader | None) -> bool:
    """Say whether any of the graders uses the environment's own reward."""
    return any(isinstance(part, EnvironmentReward) for part in singles(*graders))
