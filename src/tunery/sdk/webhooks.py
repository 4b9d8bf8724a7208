"""The operations of `client.webhooks`. A webhook is a URL to which the server posts events, such as a job's end."""

from collections.abc import Sequence

from tunery.schemas.base import Deleted
from tunery.schemas.webhooks import Delivery, NewWebhook, Webhook
from tunery.sdk.transport.plans import Plan, Request, delete_at, fetch, fetch_all, path_of


def create_webhook(url: str, *, events: Sequence[str] | None = None) -> Plan[NewWebhook]:
    """Add a webhook, by default for every type of event. Its signing secret is returned only by this call."""
    return fetch(NewWebhook, Request("POST", "/webhooks", json={"url": url, "events": events}, creates=True))


def list_webhooks() -> Plan[list[Webhook]]:
    return fetch_all(Webhook, "/webhooks")


def delete_webhook(webhook_id: str) -> Plan[Deleted]:
    return delete_at("webhooks", webhook_id)


def send_test(webhook_id: str) -> Plan[Delivery]:
    """Queue an event of the type `webhook.test` for the webhook."""
    return fetch(Delivery, Request("POST", path_of("webhooks", webhook_id, "test")))


def list_deliveries(webhook_id: str, limit: int | None = None) -> Plan[list[Delivery]]:
    """List the webhook's events, each with the state of its delivery, newest first."""
    return fetch_all(Delivery, path_of("webhooks", webhook_id, "deliveries"), limit)
