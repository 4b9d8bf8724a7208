"""Webhooks: the URLs at which a tenant receives events, and the record of each delivery."""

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
    events: list[EventType] | None = Field(
        None, min_length=1, max_length=100, description="The types of event to send. The default is all of them."
    )


class Webhook(Output):
    id: str
    object: Literal["webhook"] = "webhook"
    created_at: int
    url: str
    events: list[str] | None


class NewWebhook(Webhook):
    secret: str = Field(
        description="The secret with which to verify events' signatures. It is shown only in this reply."
    )


class Delivery(Output):
    """One event for one webhook, and the state of the tries to deliver it."""

    id: str = Field(description="Sent in the header `webhook-id`. It is the same on every try.")
    object: Literal["webhook.delivery"] = "webhook.delivery"
    created_at: int
    type: str
    data: dict[str, Any]
    status: str = Field(description="pending, delivered or failed.")
    tries: int
    error: str | None = Field(description="Why the last try failed, if it did.")
    next_try_at: int | None
