"""Routes for a tenant's webhooks: the URLs to which Tunery sends events."""

from tunery.accounts.webhooks import service as webhooks
from tunery.api.routing import IdempotencyKey, ShortPaging, TheCaller, ThePlatform, new_router
from tunery.schemas.base import Deleted, Page
from tunery.schemas.webhooks import Delivery, NewWebhook, Webhook, WebhookRequest

router = new_router("/v1/webhooks", "webhooks")


@router.post("")
def create_webhook(
    platform: ThePlatform, caller: TheCaller, body: WebhookRequest, idempotency_key: IdempotencyKey = None
) -> NewWebhook:
    """Register a URL to receive events. The secret that signs them is shown only in this reply."""
    return webhooks.create_webhook(platform, caller.tenant_id, body, idempotency_key)


@router.get("")
def list_webhooks(platform: ThePlatform, caller: TheCaller, paging: ShortPaging) -> Page[Webhook]:
    return webhooks.list_webhooks(platform, caller.tenant_id, paging)


@router.delete("/{webhook_id}")
def delete_webhook(platform: ThePlatform, caller: TheCaller, webhook_id: str) -> Deleted:
    return webhooks.delete_webhook(platform, caller.tenant_id, webhook_id)


@router.post("/{webhook_id}/test")
def test_webhook(platform: ThePlatform, caller: TheCaller, webhook_id: str) -> Delivery:
    """Queue an event of the type `webhook.test` for this webhook."""
    return webhooks.send_test(platform, caller.tenant_id, webhook_id)


@router.get("/{webhook_id}/deliveries")
def list_deliveries(platform: ThePlatform, caller: TheCaller, webhook_id: str, paging: ShortPaging) -> Page[Delivery]:
    return webhooks.list_deliveries(platform, caller.tenant_id, webhook_id, paging)
