"""Where an environment runs: in the sandbox, or at the tenant's service. Both take the same requests."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from pydantic import ValidationError

from tunery.graders.python import LOAD_SECONDS, unpacked
from tunery.graders.remote import CALLS_AT_ONCE
from tunery.graders.sandbox.process import Sandbox
from tunery.graders.sandbox.scratch import remove_tree
from tunery.graders.types import Host
from tunery.schemas.base import InvalidInputError, explain
from tunery.schemas.calls import EnvironmentCall
from tunery.schemas.environments import AnyEnvironment, Description, HttpEnvironment, Limits, PythonEnvironment
from tunery.schemas.graders import AnyGrader, EnvironmentReward, singles

EPISODES_IN_A_WORKER = 24  # so that each can have two files open
Request = dict[str, Any]


@dataclass(frozen=True)
class Response:
    """JSON, or why there is none. Only an `outage` is surely not the model's doing."""

    text: str = ""
    error: str | None = None
    cause: Literal["code", "timeout", "outage"] = "code"
    printed: str = ""
    seconds: float = 0


class Environment(ABC):
    description: Description

    def __init__(self, limits: Limits) -> None:
        self.limits = limits

    @cached_property
    def tools(self) -> list[dict[str, Any]]:
        """As serving gives them to a template."""
        return [tool.model_dump(exclude_none=True) for tool in self.description.tools]

    @abstractmethod
    def describe(self) -> Response: ...

    @abstractmethod
    def send(self, request: Request, seconds: float) -> Response: ...

    def each(self, actions: Iterable[Callable[[], None]]) -> None:
        for action in actions:
            action()

    def close(self) -> None:  # noqa: B027
        """Stop its workers, if it has any."""


class _Service(Environment):
    def __init__(self, definition: HttpEnvironment, host: Host) -> None:
        super().__init__(definition)
        self._definition, self._host = definition, host

    def describe(self) -> Response:
        return self.send({"action": "describe"}, LOAD_SECONDS)

    def send(self, request: Request, seconds: float) -> Response:
        said = self._host.call(EnvironmentCall(service=self._definition, body=request, seconds=seconds))
        slow_call = said.timed_out and request["action"] == "call"  # which its arguments may have made it
        return Response(said.text, said.error, "timeout" if slow_call else "outage", seconds=said.seconds)

    def each(self, actions: Iterable[Callable[[], None]]) -> None:
        with ThreadPoolExecutor(CALLS_AT_ONCE) as pool:
            list(pool.map(lambda action: action(), actions))


@dataclass(eq=False)
class _Worker:
    sandbox: Sandbox | None = None
    episodes: int = 0


class _Sandboxed(Environment):
    """A worker that is killed takes its episodes' state along. Each is brought back by repeating its requests."""

    def __init__(self, definition: PythonEnvironment, host: Host) -> None:
        super().__init__(definition)
        self._code, self._host = definition.code, host
        self._folder = unpacked(host.bundle(definition.bundle), host.folder) if definition.bundle else None
        self._workers = [_Worker()]
        self._episodes: dict[str, tuple[_Worker, list[Request]]] = {}
        self._held_by: dict[str, Sandbox] = {}

    def describe(self) -> Response:
        return self._start(self._workers[0])

    def send(self, request: Request, seconds: float) -> Response:
        if (episode := request["episode"]) not in self._episodes:
            if not (worker := next((w for w in self._workers if w.episodes < EPISODES_IN_A_WORKER), None)):
                self._workers.append(worker := _Worker())
            worker.episodes += 1
            self._episodes[episode] = worker, []
        worker, history = self._episodes[episode]
        if not (response := self._restore(episode, worker, history)).error:
            response = self._ask(worker, request, seconds)
            history += [] if response.error else [request]
        if request["action"] == "finish":
            worker.episodes -= 1
            del self._episodes[episode]
            self._held_by.pop(episode, None)
        return response

    def close(self) -> None:
        for sandbox in filter(None, (worker.sandbox for worker in self._workers)):
            sandbox.close()
        if self._folder:
            remove_tree(self._folder)

    def _restore(self, episode: str, worker: _Worker, history: list[Request]) -> Response:
        response = Response() if worker.sandbox and worker.sandbox.alive else self._start(worker)
        if worker.sandbox and self._held_by.get(episode) is not worker.sandbox:
            self._held_by[episode] = worker.sandbox
            for request in history:
                response = (
                    response if response.error else self._ask(worker, request, self.limits.max_seconds + LOAD_SECONDS)
                )
        return Response(error=response.error, cause="outage")

    def _start(self, worker: _Worker) -> Response:
        worker.sandbox = Sandbox(self._host.folder, self._host.confined, self._folder, "environment")
        if (loaded := self._ask(worker, {"source": self._code, "folder": self._folder}, LOAD_SECONDS)).error:
            worker.sandbox.close()
        return loaded

    def _ask(self, worker: _Worker, request: Request, seconds: float) -> Response:
        assert worker.sandbox
        started, reply = time.monotonic(), worker.sandbox.call(request, seconds)
        took = time.monotonic() - started
        return Response(worker.sandbox.text, reply.error, "timeout" if reply.timed_out else "code", reply.output, took)


@contextmanager
def open_environment(
    definition: AnyEnvironment | None, host: Host, graders: Iterable[AnyGrader | None] = ()
) -> Iterator[Environment | None]:
    """It raises InvalidInputError if it cannot load or cannot serve the graders. Use it on this thread."""
    if not definition:
        yield None
        return
    with closing(
        _Sandboxed(definition, host) if isinstance(definition, PythonEnvironment) else _Service(definition, host)
    ) as environment:
        if (described := environment.describe()).error:
            raise InvalidInputError(f"The environment could not be loaded:\n{described.error}", "environment")
        try:
            environment.description = Description.model_validate_json(described.text)
        except ValidationError as error:
            raise InvalidInputError(f"environment: {explain(error.errors())}", "environment") from None
        if needs_reward(*graders) and not environment.description.reward:
            raise InvalidInputError("The environment has no reward. Add one to it, or give a grader.", "grader")
        yield environment


def needs_reward(*graders: AnyGrader | None) -> bool:
    return any(isinstance(part, EnvironmentReward) for part in singles(*graders))
