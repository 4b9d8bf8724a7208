"""Opens an environment, which runs in the sandbox, as a tenant's HTTP service or on an OpenEnv server.

All kinds take the same requests about an episode: `reset`, then a `call` for each use of a tool, then `finish`.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from pydantic import ValidationError

from tunery.environments.openenv.backend import OpenEnvServer
from tunery.environments.request_window import RequestWindow
from tunery.environments.sandboxed import SandboxedEnvironment
from tunery.environments.types import Environment, Request, Response
from tunery.graders.python import LOAD_SECONDS
from tunery.graders.types import Host
from tunery.schemas.base import InvalidInputError, explain
from tunery.schemas.calls import EnvironmentCall
from tunery.schemas.environments import (
    AnyEnvironment,
    Description,
    HttpEnvironment,
    OpenEnvEnvironment,
    PythonEnvironment,
)
from tunery.schemas.graders import AnyGrader, EnvironmentReward, singles


class _Service(Environment):
    """An environment that runs as a tenant's HTTP service."""

    def __init__(self, definition: HttpEnvironment, host: Host) -> None:
        super().__init__(definition)
        self._definition = definition
        self._host = host
        self._requests = RequestWindow()

    def describe(self) -> Response:
        response = self.send({"action": "describe"}, LOAD_SECONDS)
        if response.error and re.search("answered (307|404|405)", response.error):
            address = self._definition.url or f"endpoint:{self._definition.endpoint}"
            advice = f"If it is an OpenEnv server, give it as openenv:{address}"
            return replace(response, error=f"{response.error}\n{advice}")
        return response

    def send(self, request: Request, seconds: float) -> Response:
        with self._requests.place():
            reply = self._host.call(EnvironmentCall(service=self._definition, body=request, seconds=seconds))
        # A tool call that times out is not an outage, because the model's arguments may have made it slow.
        slow_call = reply.timed_out and request["action"] == "call"
        return Response(reply.text, reply.error, "timeout" if slow_call else "outage", seconds=reply.seconds)


@contextmanager
def open_environment(
    definition: AnyEnvironment | None, host: Host, graders: Iterable[AnyGrader | None] = ()
) -> Iterator[Environment | None]:
    """Open the environment, or yield None if there is no definition.

    Raise InvalidInputError if it cannot load, or if `graders` need a reward that it does not give.
    """
    if not definition:
        yield None
        return
    with closing(_backend(definition, host)) as environment:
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


def _backend(definition: AnyEnvironment, host: Host) -> Environment:
    match definition:
        case PythonEnvironment():
            return SandboxedEnvironment(definition, host)
        case OpenEnvEnvironment():
            return OpenEnvServer(definition, host)
    return _Service(definition, host)


def needs_reward(*graders: AnyGrader | None) -> bool:
    """Say whether any of the graders uses the environment's own reward."""
    return any(isinstance(part, EnvironmentReward) for part in singles(*graders))
