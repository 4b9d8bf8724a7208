"""What every kind of environment offers to the loop that plays episodes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from tunery.schemas.environments import Description, Limits

Request = dict[str, Any]


@dataclass(frozen=True)
class Response:
    """An environment's reply as JSON text, or an error with its cause.

    The model's own calls may have caused a `code` error or a `timeout`. Only an `outage` is surely not its doing.
    `full` answers a reset that must wait until other episodes have finished.
    """

    text: str = ""
    error: str | None = None
    cause: Literal["code", "timeout", "outage", "full"] = "code"
    printed: str = ""
    seconds: float = 0
    observation: str = ""  # what a reset adds to the prompt
    done: bool = False  # whether a call has ended the episode


class Environment(ABC):
    """An environment that is ready to take requests. `open_environment` makes one and sets its `description`.

    Different episodes may send their requests from different threads at once.
    """

    description: Description
    text_action: str | None = None  # if set, each of the model's turns is sent as this argument of `STEP_TOOL`
    episodes_at_once = 256
    adds_workers = False  # whether more processes may be started for speed. The API server leaves this off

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
        """Send one request about an episode, and allow it `seconds`, not counting its wait for other requests."""

    def close(self) -> None:  # noqa: B027
        """End the environment's worker processes or sessions, if it has any."""
