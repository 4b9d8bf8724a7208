"""The vocabulary of grading: a `Scorer` takes `Answer`s to a prompt and gives a `Reply` for each.

Throughout the package, `item` is the dataset row that the prompt came from and `sample` is an answer as a grader sees
it. Both names are OpenAI's. A judge is a model that grades.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol

from pydantic_core import from_json

from tunery.schemas.calls import Call, CallReply, ErrorKind, SessionCall, SessionReply
from tunery.schemas.tool_calls import tagged, text_with_calls
from tunery.schemas.tools import FunctionCall


@dataclass(frozen=True)
class Reply:
    """A grader's result for one answer: a score, an error, or neither if the grader does not apply to the answer."""

    value: float | None = None
    error: str | None = None
    output: str = ""  # what the tenant's code printed
    timed_out: bool = False
    error_kind: ErrorKind = "python_grader_runtime_error"
    parts: dict[str, float | None] = field(default_factory=dict)  # the score of each part or reward function
    reasoning: str = ""  # the reasons that judges gave
    judge_tokens: dict[str, int] = field(default_factory=dict)  # by model
    warnings: tuple[str, ...] = ()  # the reasons why a job might give the answer another score

    def score(self, error_score: float | Literal["skip"] = 0.0) -> float | None:
        """Return the score to train on, or None to leave the answer out.

        A failure counts as `error_score`, unless a judge or a service was down, which says nothing about the answer.
        Such a failure has the kind `model_grader_server_error`.
        """
        if not self.error:
            return self.value
        return None if error_score == "skip" or self.error_kind == "model_grader_server_error" else error_score


@dataclass(frozen=True)
class Answer:
    """A model's answer to one prompt, or a whole episode in an environment (see `tunery.environments`)."""

    text: str
    finish_reason: str = "stop"
    reasoning: str = ""
    token_ids: Sequence[int] = ()  # the model's own tokens, with its end token, or none if they are not known
    # The fields below are set only for an episode. `text` is then the model's last turn.
    turns: Sequence[dict[str, Any]] = ()
    environment_reward: float | None = None
    printed: str = ""  # what the environment printed
    failure: Reply | None = None  # the environment's failure, which replaces any grader's reply
    # The calls of a single answer, in OpenAI's form. An episode has its calls in `turns` instead.
    tool_calls: Sequence[dict[str, Any]] = ()
    # All that the model wrote in a single answer, without special tokens. Read it through `written`.
    raw_text: str | None = None
    # For a stored rollout, the `Host.progress` that it was first scored under.
    trainer_state: Mapping[Any, float] | None = None
    warnings: tuple[str, ...] = ()  # what had to be assumed in reading an answer that no model wrote

    @property
    def written(self) -> str:
        """All that the model wrote. If only the parts are known, they are joined in the way that most models write."""
        if self.raw_text is not None:
            return self.raw_text
        rest = tagged([FunctionCall(**call["function"]) for call in self.tool_calls], self.text)
        if not self.reasoning:
            return rest
        was_cut_off_while_reasoning = self.finish_reason == "length" and not rest
        return f"<think>\n{self.reasoning}" + ("" if was_cut_off_while_reasoning else f"\n</think>\n\n{rest}")

    @property
    def calls(self) -> list[dict[str, Any]]:
        """Every tool call of the answer or the episode, in order."""
        return [*(call for turn in self.turns for call in turn.get("tool_calls", [])), *self.tool_calls]

    @property
    def shown(self) -> str:
        """The text with a line for each of `tool_calls`, by which people and checks tell answers apart."""
        return text_with_calls(self.text, self.tool_calls)

    @cached_property
    def sample(self) -> dict[str, Any]:
        """The answer in the form that OpenAI's graders call `sample`."""
        try:
            parsed = from_json(self.text, allow_inf_nan=False)
        except ValueError:
            parsed = None
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        finish_reason = self.finish_reason
        if self.tool_calls:
            message["tool_calls"] = list(self.tool_calls)
            finish_reason = "tool_calls" if finish_reason == "stop" else finish_reason
        episode = {"turns": list(self.turns), "environment_reward": self.environment_reward} if self.turns else {}
        return episode | {
            "output_text": self.text,
            "output_json": parsed,
            "output_tools": self.calls,
            "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        }


CodeKind = Literal["grader", "environment"]


class AnySandbox(Protocol):
    """A process that runs a tenant's code, here or in a pod. `sandbox.process.Sandbox` describes its members."""

    alive: bool
    is_waiting: bool
    readable: Path | None
    text: str

    def call(self, request: object, timeout: float) -> Reply: ...

    def close(self) -> None: ...


class Sandboxes(Protocol):
    """A place where sandboxes run."""

    def start(self, kind: CodeKind, bundle: str | None) -> AnySandbox:
        """Start a sandbox that can read the bundle (a zip of a tenant's code and its packages) with this id."""


class Session(Protocol):
    """A session on an OpenEnv server, which the control plane holds. It begins with its first call."""

    def ask(self, call: SessionCall) -> SessionReply: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Host:
    """What graders and environments need from the process that runs them, which is the server or a job's runner."""

    sandboxes: Sandboxes
    timeout: float  # the seconds that sandboxed code may take for one answer
    call: Callable[[Call], CallReply]  # has the server call a model or a tenant's service
    cached: bool = True  # whether a judge's earlier reply to the same question may be reused
    # What TRL's reward functions get as `trainer_state`.
    progress: dict[str, float] = field(default_factory=dict)
    # The columns of the file that is being graded. As in TRL, reward functions get None for one that a row lacks.
    columns: set[str] = field(default_factory=set)
    # In the server, reads an answer that no model wrote, given its row, as a job would have read it.
    read_typed: Callable[[Answer, dict[str, Any]], Answer] | None = None
    # Takes the place of `builtin.check_text` in the server, whose process must not be kept busy.
    check_text: Callable[[Any, dict[str, Any]], Reply] | None = None
    open_session: Callable[[], Session] | None = None


# Answers to one prompt, and the prompt's row.
Answered = tuple[Sequence[Answer], dict[str, Any]]


class Scorer(ABC):
    """A grader that is ready to score answers. `scorers.open_scorer` makes one from a definition."""

    @abstractmethod
    def score(self, answers: Sequence[Answer], item: dict[str, Any]) -> list[Reply]:
        """Return one reply for each of the answers to one prompt."""

    def score_many(self, answered: Sequence[Answered]) -> list[list[Reply]]:
        """Score the answers to several prompts. Scorers that wait on a network override this to work in parallel."""
        return [self.score(answers, item) for answers, item in answered]

    def replies(self, answered: Sequence[Answered]) -> list[list[Reply]]:
        """Score as `score_many` does, and then add what each answer's environment printed, and its failure if any."""
        return [
            [
                replace(answer.failure or reply, output=answer.printed + reply.output, judge_tokens=reply.judge_tokens)
                for answer, reply in zip(answers, replies, strict=True)
            ]
            for (answers, _), replies in zip(answered, self.score_many(answered), strict=True)
        ]

    def check(self) -> None:  # noqa: B027
        """Raise InvalidInputError if the grader could never work."""

    def pop_load_output(self) -> str:
        """Return what the tenant's code printed as it loaded, which the next reply will then leave out."""
        return ""

    def close(self) -> None:  # noqa: B027
        """Stop the scorer's worker processes, if it has any."""
