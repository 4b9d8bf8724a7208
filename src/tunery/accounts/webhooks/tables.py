"""The tables of webhooks and their deliveries."""

from typing import Any

from sqlalchemy import JSON, Index
from sqlmodel import Field

from tunery.core.tables import Leased, Owned


class WebhookRow(Owned, Leased, table=True):
    __tablename__ = "webhooks"
    __table_args__ = (Index(None, "tenant_id", "created_at"),)

    url: str
    events: list[str] | None = Field(sa_type=JSON)  # None subscribes to every type of event
    sealed_secret: str  # the signing secret, encrypted


class DeliveryRow(Owned, table=True):
    """One event for one webhook. It is pending for as long as it has a `due_at`."""

    __tablename__ = "webhook_deliveries"
    __table_args__ = (Index(None, "webhook_id", "created_at"), Index(None, "webhook_id", "due_at"))

    webhook_id: str = Field(foreign_key="webhooks.id")
    type: str
    data: dict[str, Any] = Field(sa_type=JSON)
    due_at: float | None
    tries: int = 0
    error: str | None = None
