"""A conversation, as dataset rows and chat requests both write it."""

from typing import Literal

from pydantic import BaseModel, field_validator


class Message(BaseModel):
    """One turn, normalised here so that training and serving render the same text.

    Other keys are ignored: clients send back whole assistant messages, null fields and all.
    """

    role: Literal["system", "user", "assistant"]
    content: str

    @field_validator("role", mode="before")
    @classmethod
    def _developer_is_system(cls, role: object) -> object:
        return "system" if role == "developer" else role

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: object) -> object:
        if not isinstance(content, list):
            return content
        for part in content:
            if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                raise ValueError('each part must be {"type": "text", "text": "..."}; only text is supported')
        return "\n".join(part["text"] for part in content)
