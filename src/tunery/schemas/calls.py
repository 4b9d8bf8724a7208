"""Calls to models and outside services, which the server makes on behalf of graders, environments and evaluations.

Those cannot make the calls themselves, because they have no network and no keys.
"""

from typing import Annotated, Any, Literal

from pydantic import Field

from tunery.schemas.base import Input
from tunery.schemas.environments import HttpEnvironment, OpenEnvEnvironment
from tunery.schemas.graders import Http, JudgeSampling
from tunery.schemas.job_options import option, response_format_option
from tunery.schemas.messages import ChatMessage, Message
from tunery.schemas.tools import AnyResponseFormat, FunctionCall

CALL_SECONDS = 180
CALL_TRIES = 3
ErrorKind = Literal[
    "python_grader_runtime_error",
    "invalid_variable_error",
    "formula_parse_error",
    "model_grader_server_error",
    "model_grader_parse_error",
    "model_grader_refusal_error",
    "other_error",
]


class Expected(Input):
    """The form that a judge's `result` must have: one of `labels`, a list of `count` numbers, or else one number."""

    labels: list[str] | None = None
    count: int | None = Field(None, ge=1, le=64)


class ModelCall(Input):
    """A chat completion, from a model that is served here or from a saved endpoint."""

    type: Literal["model"] = "model"
    model: str
    endpoint: str | None
    messages: list[ChatMessage | Message]
    tools: list[dict[str, Any]] = []
    response_format: AnyResponseFormat = response_format_option()
    sampling: JudgeSampling
    expected: Expected | None = Field(
        None, description="Set if the model is a judge. Its reply is then parsed and cached."
    )
    fresh: bool = Field(False, description="Whether to bypass the cache of judges' replies.")
    with_tokens: bool = option(
        False, example=True, description="Whether a model that is served here must fill `token_ids` and `raw_text`."
    )


class HttpCall(Input):
    """A request to the service behind an `http` grader."""

    type: Literal["http"] = "http"
    grader: Http
    body: dict[str, Any]

    @property
    def service(self) -> Http:
        return self.grader


class EnvironmentCall(Input):
    """A request to the service behind an `http` environment."""

    type: Literal["environment"] = "environment"
    service: HttpEnvironment
    body: dict[str, Any]
    seconds: float = Field(gt=0, le=CALL_SECONDS, description="The time limit for all tries together.")


Call = Annotated[ModelCall | HttpCall | EnvironmentCall, Field(discriminator="type")]


class CallBody(Input):
    call: Call
    step: int | None = option(None, example=1, ge=0, lt=2**31, description="The job's step that the call is for.")


class CallReply(Input):
    """The result of any kind of call. Each kind fills only the fields that apply to it."""

    text: str = Field("", description="A model's answer, a judge's reasons or an environment's JSON.")
    calls: list[FunctionCall] = []
    timed_out: bool = False
    reasoning: str = ""
    token_ids: list[int] = option([], example=[1])
    raw_text: str | None = option(None, example="<think>Hm.</think>4")
    finish_reason: str = "stop"
    numbers: list[float | None] = []
    label: str | None = None
    error: str | None = None
    error_kind: ErrorKind | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0.0


SessionCallType = Literal["schema", "reset", "step"]


class SessionCall(Input):
    """A request in a session on an OpenEnv server. Every call of a session goes where its first one did."""

    type: SessionCallType
    service: OpenEnvEnvironment
    data: dict[str, Any]
    seconds: float = Field(gt=0, le=CALL_SECONDS)


class SessionReply(Input):
    text: str = Field("", description="The OpenEnv server's JSON.")
    error: str | None = None
    timed_out: bool = False
    full: bool = Field(False, description="Whether there is no room for the session now, so that it should wait.")
    seconds: float = 0.0
