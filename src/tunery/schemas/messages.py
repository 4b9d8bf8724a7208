"""A conversation, as dataset rows and chat requests both write it."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from tunery.schemas.base import Untrusted
from tunery.schemas.tools import ToolCall


class Turn(Untrusted):
    """Normalised here so that training and serving render the same text.

    Other keys are ignored: clients send back whole assistant messages, null fields and all.
    """

    def for_template(self) -> dict[str, Any]:
        return self.model_dump()

    @field_validator("role", mode="before", check_fields=False)
    @classmethod
    def _developer_is_system(cls, role: object) -> object:
        return "system" if role == "developer" else role

    @field_validator("content", mode="before", check_fields=False)
    @classmethod
    def _join_parts(cls, content: object) -> object:
        if not isinstance(content, list):
            return content
        for part in content:
            if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                raise ValueError('each part must be {"type": "text", "text": "..."}; only text is supported')
        return "\n".join(part["text"] for part in content)


class Message(Turn):
    """A turn of plain text."""

    role: Literal["system", "user", "assistant"]
    content: str


class ChatMessage(Turn):
    """A turn that may also call tools, or give a call's result."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant" and (self.content is None or self.tool_calls):
            raise ValueError(f"a {self.role} message needs content, and can have no tool_calls")
        if self.role == "tool" and not self.tool_call_id:
            raise ValueError("a tool message needs the tool_call_id of the call that it answers")
        return self

    @property
    def uses_tools(self) -> bool:
        return self.role == "tool" or bool(self.tool_calls)

    def for_engine(self) -> dict[str, Any]:
        """Templates join `content` to other text, so it is never null."""
        turn: dict[str, Any] = {"role": self.role, "content": self.content or ""}
        if self.tool_calls:
            turn["tool_calls"] = [call.model_dump() for call in self.tool_calls]
        if self.role == "tool":
            turn["tool_call_id"] = self.tool_call_id
        return turn

    def for_template(self) -> dict[str, Any]:
        turn = self.for_engine()
        for written, call in zip(turn.get("tool_calls", []), self.tool_calls or [], strict=True):
            written["function"]["arguments"] = call.function.parsed_arguments
        return turn


class AnswerMessage(ChatMessage):
    reasoning: str | None = None
