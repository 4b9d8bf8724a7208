"""The vocabulary of grading."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic_core import from_json

from tunery.schemas.calls import Call, CallReply, ErrorKind


@dataclass(frozen=True)
class Reply:
    """A usable score, or None for "does not apply", or an error."""

    value: float | None = None
    error: str | None = None
    output: str = ""  # what it printed
    timed_out: bool = False
    error_kind: ErrorKind = "python_grader_runtime_error"
    parts: dict[str, float | None] = field(default_factory=dict)
    reasoning: str = ""  # its judges'
    judge_tokens: dict[str, int] = field(default_factory=dict)  # by model

    def score(self, error_score: float | Literal["skip"] = 0.0) -> float | None:
        """What the answer counts as. A judge or a service that is down says nothing of the answer."""
        if not self.error:
            return self.value
        return None if error_score == "skip" or self.error_kind == "model_grader_server_error" else error_score


@dataclass(frozen=True)
class Answer:
    text: str
    finish_reason: str = "stop"
    reasoning: str = ""
    token_ids: Sequence[int] = ()
    # The rest are an episode's, whose last turn is the text.
    turns: Sequence[dict[str, Any]] = ()
    environment_reward: float | None = None
    printed: str = ""
    failure: Reply | None = None  # the environment's, which stands in for any grader's reply

    @cached_property
    def sample(self) -> dict[str, Any]:
        """What OpenAI's graders call `sample`."""
        try:
            parsed = from_json(self.text, allow_inf_nan=False)
        except ValueError:
            parsed = None
        message = {
            "role": "assistant",
            "content": self.text,
            **({"reasoning": self.reasoning} if self.reasoning else {}),
        }
        episode = {"turns": list(self.turns), "environment_reward": self.environment_reward} if self.turns else {}
        return episode | {
            "output_text": self.text,
            "output_json": parsed,
            "output_tools": [call for turn in self.turns for call in turn.get("tool_calls", [])],
            "choices": [{"index": 0, "message": message, "finish_reason": self.finish_reason}],
        }


@dataclass(frozen=True)
class Host:
    """What graders need from wherever they run."""

    folder: Path
    confined: bool
    timeout: float
    call: Callable[[Call], CallReply]
    bundle: Callable[[str], Path]  # a zip, by its id
    cached: bool = True  # whether a judge may be spared a question that it has answered
    # What TRL's reward functions get as `trainer_state`.
    progress: dict[str, int] = field(default_factory=lambda: {"global_step": 0, "max_steps": 1})


# Answers to one prompt, and the prompt's row.
Answered = tuple[Sequence[Answer], dict[str, Any]]


class Scorer(ABC):
    @abstractmethod
    def score(self, answers: Sequence[Answer], item: dict[str, Any]) -> list[Reply]:
        """One reply for each of the answers to one prompt."""

    def score_many(self, answered: Sequence[Answered]) -> list[list[Reply]]:
        """A scorer that waits on a network takes them together."""
        return [self.score(answers, item) for answers, item in answered]

    def replies(self, answered: Sequence[Answered]) -> list[list[Reply]]:
        """Like `score_many`, and with what the answers' environment had to say."""
        return [
            [
                replace(answer.failure or reply, output=answer.printed + reply.output, judge_tokens=reply.judge_tokens)
                for answer, reply in zip(answers, replies, strict=True)
            ]
            for (answers, _), replies in zip(answered, self.score_many(answered), strict=True)
        ]

    def check(self) -> None:  # noqa: B027
        """Raise InvalidInputError if it could never work."""

    def close(self) -> None:  # noqa: B027
        """Stop its workers, if it has any."""
