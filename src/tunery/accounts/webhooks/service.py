"""Manages a tenant's webhooks, and queues events for them. `reconciler` sends the queued events."""

import base64
import secrets
import time
from typing import Any, Literal

from sqlalchemy import delete
from sqlmodel import Session, col

from tunery.accounts.webhooks.tables import DeliveryRow, WebhookRow
from tunery.core import destinations, idempotency
from tunery.core.encryption import cipher
from tunery.core.errors import ApiError
from tunery.core.ids import new_id
from tunery.core.leases import wake
from tunery.core.platform import Platform
from tunery.core.scope import Paging, count, get_owned, owned, page, read_page
from tunery.schemas.base import Deleted, Page
from tunery.schemas.webhooks import Delivery, EventType, NewWebhook, Webhook, WebhookRequest

MAX_WEBHOOKS = 10


def create_webhook(
    platform: Platform, tenant_id: str, request: WebhookRequest, idempotency_key: str | None
) -> NewWebhook:
    destinations.allowed(platform.settings, request.url)
    fernet = cipher(platform.settings)
    secret = b"whsec_" + base64.b64encode(secrets.token_bytes(32))
    row = WebhookRow(
        id=new_id("webhook-"),
        tenant_id=tenant_id,
        sealed_secret=fernet.encrypt(secret).decode(),
        **request.model_dump(),
    )
    with platform.db.write() as session:
        if earlier := idempotency.replay(session, WebhookRow, tenant_id, idempotency_key, request, row.id):
            row = earlier
        elif count(session, owned(WebhookRow, tenant_id)) >= MAX_WEBHOOKS:
            raise ApiError(429, f"You have {MAX_WEBHOOKS} webhooks, which is the limit. Delete one.")
        session.add(row)
    return NewWebhook(**_describe(row).model_dump(), secret=fernet.decrypt(row.sealed_secret).decode())


def list_webhooks(platform: Platform, tenant_id: str, paging: Paging) -> Page[Webhook]:
    return read_page(platform.db, owned(WebhookRow, tenant_id), WebhookRow, tenant_id, paging, _describe)


def delete_webhook(platform: Platform, tenant_id: str, webhook_id: str) -> Deleted:
    with platform.db.write() as session:
        row = get_owned(session, WebhookRow, tenant_id, webhook_id)
        row.deleted_at = time.time()
        row.sealed_secret = ""
        session.exec(delete(DeliveryRow).where(col(DeliveryRow.webhook_id) == row.id))
    return Deleted(id=webhook_id, object="webhook")


def emit(session: Session, tenant_id: str, kind: EventType, data: dict[str, Any]) -> None:
    """Queue an event for each of the tenant's webhooks that subscribes to it.

    Call this in the transaction that makes the change, so that the event and the change are committed together.
    """
    for row in session.exec(owned(WebhookRow, tenant_id)).all():
        if not row.events or kind in row.events:
            _queue(session, row, kind, data)


def send_test(platform: Platform, tenant_id: str, webhook_id: str) -> Delivery:
    with platform.db.write() as session:
        row = get_owned(session, WebhookRow, tenant_id, webhook_id)
        tests = owned(DeliveryRow, tenant_id).where(
            DeliveryRow.webhook_id == row.id, DeliveryRow.type == "webhook.test"
        )
        if count(session, tests.where(DeliveryRow.created_at > time.time() - 60)) >= 10:
            raise ApiError(429, "A webhook can be tested ten times a minute. Try again shortly.", retry_after=10)
        return _describe_delivery(_queue(session, row, "webhook.test", {"id": row.id}))


def list_deliveries(platform: Platform, tenant_id: str, webhook_id: str, paging: Paging) -> Page[Delivery]:
    with platform.db.read() as session:
        get_owned(session, WebhookRow, tenant_id, webhook_id)
        query = owned(DeliveryRow, tenant_id).where(DeliveryRow.webhook_id == webhook_id)
        rows, more = page(session, query, DeliveryRow, tenant_id, paging)
    return Page.of([_describe_delivery(row) for row in rows], more)


def _queue(session: Session, webhook: WebhookRow, kind: str, data: dict[str, Any]) -> DeliveryRow:
    row = DeliveryRow(
        id=new_id("evt_"), tenant_id=webhook.tenant_id, webhook_id=webhook.id, type=kind, data=data, due_at=time.time()
    )
    session.add(row)
    wake(webhook)
    return row


def _describe(row: WebhookRow) -> Webhook:
    return Webhook(id=row.id, created_at=int(row.created_at), url=row.url, events=row.events)


def _describe_delivery(row: DeliveryRow) -> Delivery:
    final_status: Literal["failed", "delivered"] = "failed" if row.error else "delivered"
    return Delivery(
        **row.model_dump(include={"id", "type", "data", "tries", "error"}),
        created_at=int(row.created_at),
        status="pending" if row.due_at else final_status,
        next_try_at=int(row.due_at) if row.due_at else None,
    )
