"""The rows of a supervised job: conversations whose assistant turns are to be learned."""

import hashlib
from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, field_validator, model_validator
from pydantic_core import from_json, to_json

from tunery.schemas.base import Untrusted
from tunery.schemas.messages import ChatMessage
from tunery.schemas.tools import MAX_TOOLS, Tool

# Each is rendered with all that came before it.
MAX_ANSWERS = 100


class TaughtTurn(ChatMessage):
    weight: Literal[0, 1] | None = Field(None, description="0 keeps an assistant turn out of the loss.")
    reasoning: str | None = Field(None, validation_alias=AliasChoices("reasoning", "reasoning_content"))

    @model_validator(mode="before")
    @classmethod
    def _as_the_api_writes_it(cls, turn: object) -> object:
        """Hugging Face's datasets give calls no ids, and their arguments as objects."""
        if not isinstance(turn, dict):
            return turn
        if turn.get("function_call"):
            raise ValueError("function_call is not supported; write it as tool_calls")
        if isinstance(calls := turn.get("tool_calls"), list):
            turn = turn | {"tool_calls": [_call(each, at) for at, each in enumerate(calls)]}
        return turn | {"tool_call_id": turn.get("tool_call_id") or "call00000"}

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.taught and not (self.content or "").strip() and not self.tool_calls:
            raise ValueError("an assistant turn needs content or tool_calls")
        return self

    @property
    def taught(self) -> bool:
        return self.role == "assistant" and self.weight != 0

    def for_template(self) -> dict[str, Any]:
        return super().for_template() | ({"reasoning_content": self.reasoning} if self.reasoning else {})


class Conversation(Untrusted):
    messages: list[TaughtTurn] = Field(min_length=1)
    tools: list[Tool] | None = Field(None, max_length=MAX_TOOLS)

    @model_validator(mode="before")
    @classmethod
    def _no_functions(cls, row: object) -> object:
        if isinstance(row, dict) and row.get("functions"):
            raise ValueError("functions: this is not supported; write them as tools")
        return row

    @field_validator("tools", mode="before")
    @classmethod
    def _perhaps_as_text(cls, tools: object) -> object:
        """Tables and Parquet files hold them so."""
        return (from_json(tools) if tools.strip() else None) if isinstance(tools, str) else tools

    @field_validator("messages")
    @classmethod
    def _ends_in_an_answer(cls, turns: list[TaughtTurn]) -> list[TaughtTurn]:
        if turns[-1].role != "assistant":
            raise ValueError(
                "a supervised job learns the assistant's turns, so the last must be one. Add it, give the row a "
                "`completion`, or name the assistant's column."
            )
        if "user" not in [turn.role for turn in turns[: next((at for at, t in enumerate(turns) if t.taught), None)]]:
            raise ValueError(
                "a user's turn must come before the first assistant turn to learn. Give a greeting a weight of 0."
            )
        if not 1 <= sum(turn.taught for turn in turns) <= MAX_ANSWERS:
            raise ValueError(f"a row needs from 1 to {MAX_ANSWERS} assistant turns whose weight is not 0")
        return turns

    @property
    def opening(self) -> list[TaughtTurn]:
        """What comes before the first answer."""
        return self.messages[: [turn.taught for turn in self.messages].index(True)]

    @property
    def offered(self) -> list[dict[str, Any]] | None:
        """The tools, as serving gives them to a template."""
        return [tool.model_dump(exclude_none=True) for tool in self.tools] if self.tools else None

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(turn.uses_tools for turn in self.messages)

    @property
    def fingerprint(self) -> bytes:
        """Equal if all but their last answers differ only in case or spacing."""
        return hashlib.sha256(
            to_json([(t.role, (t.content or "").casefold().split()) for t in self.messages[:-1]])
        ).digest()


def _call(call: Any, number: int) -> object:
    if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
        return call
    try:
        arguments = from_json(given) if isinstance(given := function.get("arguments"), str) else given
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of tool_calls[{number}] must be a JSON object")
    return {
        "id": call.get("id") or f"call{number:05}",
        "function": function | {"arguments": to_json(arguments).decode()},
    }
