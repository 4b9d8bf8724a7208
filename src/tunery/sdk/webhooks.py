"""The SDK's operations on webhooks."""

from collections.abc import Sequence

from tunery.schemas.base import Deleted
from tunery.schemas.webhooks import Delivery, NewWebhook, Webhook
from tunery.sdk.transport.plans import Plan, Request, fetch, fetch_all, path_of


def create_webhook(url: str, *, events: Sequence[str] | None = None) -> Plan[NewWebhook]:
    """Its secret is returned only here. By default it gets every type of event."""
    return fetch(NewWebhook, Request("POST", "/webhooks", json={"url": url, "events": events}, creates=True))


def list_webhooks() -> Plan[list[Webhook]]:
    return fetch_all(Webhook, "/webhooks")


def delete_webhook(webhook_id: str) -> Plan[Deleted]:
    return fetch(Deleted, Request("DELETE", path_of("webhooks", webhook_id)))


def send_test(webhook_id: str) -> Plan[Delivery]:
    """Queue an event of the type `webhook.test`."""
    return fetch(Delivery, Request("POST", path_of("webhooks", webhook_id, "test")))


def list_deliveries(webhook_id: str, limit: int | None = None) -> Plan[list[Delivery]]:
    """Newest first."""
    return fetch_all(Delivery, path_of("webhooks", webhook_id, "deliveries"), limit)
