"""Chat and completion requests, and the replies that the SDK reads."""

from abc import abstractmethod
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from tunery.schemas.base import Input, Name, Output
from tunery.schemas.messages import Message

MAX_CHOICES = 16
# Parameters that are not supported, with the values at which they ask for nothing. Frameworks send these.
_NEUTRAL: dict[str, list[object]] = {
    "response_format": [{"type": "text"}],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [True, False],
    "logit_bias": [{}],
    "store": [False],
    "service_tier": ["auto", "default"],
    "best_of": [1],
    "echo": [False],
}


class StreamOptions(Input):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class InferenceRequest(Input):
    model: Name
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=16)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    user: str | None = Field(None, exclude=True)
    metadata: dict[str, str] | None = Field(None, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, body: object) -> object:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value not in [None, *_NEUTRAL.get(name, [])]}

    @field_validator("top_p")
    @classmethod
    def _keep_the_likeliest_token(cls, top_p: float) -> float:
        return max(top_p, 1e-9)

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @property
    @abstractmethod
    def prompt_sizes(self) -> list[int]:
        """Each prompt's characters, or its token ids."""


class ChatRequest(InferenceRequest):
    messages: list[Message] = Field(min_length=1, max_length=4096)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    @model_validator(mode="after")
    def _top_needs_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs set to true")
        return self

    @property
    def prompt_sizes(self) -> list[int]:
        return [sum(len(message.content) for message in self.messages)]


class CompletionRequest(InferenceRequest):
    prompt: str | list[str] | list[int] | list[list[int]] = Field(min_length=1)
    max_tokens: int | None = Field(16, ge=1)
    logprobs: int | None = Field(None, ge=0, le=20)

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _one_message(cls, prompt: object, validate: Any) -> object:
        try:
            return validate(prompt)
        except ValueError:
            raise ValueError("must be text, a list of token ids, or a list of either, and not empty") from None

    @model_validator(mode="after")
    def _few_choices(self) -> Self:
        if len(self.prompts) * self.n > MAX_CHOICES:
            raise ValueError(f"the number of prompts times n must be at most {MAX_CHOICES}")
        return self

    @property
    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        return [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt

    @property
    def prompt_sizes(self) -> list[int]:
        return [len(prompt) for prompt in self.prompts]


class TokenUsage(Output):
    prompt_tokens: int = Field(ge=0)
    completion_tokens: int = Field(ge=0)
    total_tokens: int


class ChatChoice(Output):
    index: int
    message: Message
    finish_reason: str
    logprobs: dict[str, Any] | None = None


class ChatCompletion(Output):
    id: str
    model: str
    choices: list[ChatChoice]
    usage: TokenUsage

    @property
    def text(self) -> str:
        """The first choice's answer."""
        return self.choices[0].message.content
