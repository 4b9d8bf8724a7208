"""Webhooks that a tenant receives."""

from typing import Any, Literal

from pydantic import Field

from tunery.schemas.base import Input, Output

EventType = Literal[
    "fine_tuning.job.succeeded",
    "fine_tuning.job.failed",
    "fine_tuning.job.cancelled",
    "fine_tuning.job.paused",
    "fine_tuning.job.alarm",
    "schedule.cycle.ended",
    "spending.threshold",
    "subscription.changed",
]


class WebhookRequest(Input):
    url: str = Field(max_length=2000)
    events: list[EventType] | None = Field(None, min_length=1, max_length=100, description="By default all.")


class Webhook(Output):
    id: str
    object: Literal["webhook"] = "webhook"
    created_at: int
    url: str
    events: list[str] | None


class NewWebhook(Webhook):
    secret: str = Field(description="For verifying signatures. Shown only here.")


class Delivery(Output):
    id: str = Field(description="Sent as `webhook-id`, and the same on every try.")
    object: Literal["webhook.delivery"] = "webhook.delivery"
    created_at: int
    type: str
    data: dict[str, Any]
    status: str = Field(description="pending, delivered or failed.")
    tries: int
    error: str | None = Field(description="Of the last try.")
    next_try_at: int | None
