"""The table of stored chat completions."""

from typing import Any

from sqlalchemy import JSON, Index
from sqlmodel import Field

from tunery.core.tables import Owned


class CompletionRow(Owned, table=True):
    """A stored chat completion. Its id is the one that the caller was given."""

    __tablename__ = "completions"
    __table_args__ = (Index(None, "tenant_id", "created_at"), Index(None, "tenant_id", "model", "changed_at"))

    model: str
    served_by: str
    content: dict[str, Any] = Field(sa_type=JSON)  # its messages, tools and answer
    finish_reason: str
    labels: dict[str, str] = Field(sa_type=JSON)  # the request's metadata
    prompt_tokens: int
    prompt_hash: int  # of the user's last message
    size: int
    changed_at: float  # when it came, or its feedback did
    feedback_at: float | None = None
    score: float | None = None
    correction: str | None = None
    fields: dict[str, Any] | None = Field(default=None, sa_type=JSON)
