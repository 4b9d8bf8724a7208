"""Environments: the tools that a model may call in an episode, and the state behind them."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tunery.schemas.base import Input, Name, Output
from tunery.schemas.graders import AnyGrader, Http, Source
from tunery.schemas.tools import MAX_TOOLS, Tool

MAX_TURNS = 32
MAX_CALLS_IN_A_TURN = 8


class Limits(Input):
    name: Name = "environment"
    max_turns: int = Field(8, ge=1, le=MAX_TURNS, description="Times that the model may speak in an episode.")
    max_seconds: float = Field(10, ge=0.1, le=180, description="For an episode's calls together.")


class PythonEnvironment(Limits, Source):
    """Source that defines typed tool functions, and perhaps `reset(item)` and `reward(sample, item)`."""

    type: Literal["python"]


class HttpEnvironment(Limits, Http):
    """A service that is sent the actions `describe`, `reset`, `call` and `finish`."""


AnyEnvironment = Annotated[PythonEnvironment | HttpEnvironment, Field(discriminator="type")]


def graded_by_its_environment(given: object) -> object:
    """The grader of what has an environment and names none."""
    if isinstance(given, dict) and given.get("environment") and not given.get("grader"):
        return given | {"grader": {"type": "environment", "name": "environment"}}
    return given


class Description(Output):
    tools: list[Tool] = Field(min_length=1, max_length=MAX_TOOLS)
    reward: bool = Field(False, description="Whether it scores its final state.")


class ScriptedCall(Input):
    name: str = Field(max_length=64)
    arguments: dict[str, Any] = {}


Script = Annotated[list[ScriptedCall], Field(max_length=MAX_TURNS)]


class TrialRequest(Input):
    environment: AnyEnvironment
    file: Name
    row: int = Field(1, ge=1, lt=2**31, description="Which of the file's rows, counted from 1.")
    model: Name | None = Field(None, description="Plays the episode, and its tokens are billed.")
    calls: Script = Field([], description="Without a model, these are made in order.")
    answer: str = Field("", description="Without a model, the last turn.")
    grader: AnyGrader | None = None
    max_completion_tokens: int = Field(256, ge=1)


class Trial(Output):
    """One episode, played outside any job."""

    object: Literal["environment.trial"] = "environment.trial"
    tools: list[dict[str, Any]]
    prompt: list[dict[str, Any]]
    turns: list[dict[str, Any]]
    finish_reason: str
    environment_reward: float | None
    score: float | None = Field(description="The grader's, or without one the environment's.")
    parts: dict[str, float | None]
    error: str | None
    output: str = Field(description="What the environment and the grader printed.")
