"""Sends webhooks' queued events, with retries.

Each step sends one event, so that a slow receiver cannot keep a sending thread from the other webhooks. A tenant
gets only a few of the threads, so its slow receivers delay no other tenant's events.
"""

import asyncio
import time
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from functools import partial

import aiohttp
from cryptography.fernet import InvalidToken
from pydantic_core import to_json
from sqlalchemy import delete
from sqlmodel import col, select
from standardwebhooks import Webhook
from yarl import URL

from tunery.accounts.webhooks.tables import DeliveryRow, WebhookRow
from tunery.core import destinations
from tunery.core.encryption import cipher
from tunery.core.errors import ApiError
from tunery.core.leases import Lease, reconciler
from tunery.core.platform import Platform
from tunery.core.settings import DAY, HOUR, Settings

SENDERS = 64  # the most events that one server sends at once
SENDERS_PER_TENANT = 4
TIMEOUT_SECONDS = 10  # shorter than a lease, so that no other server sends the same event meanwhile
RETRY_SECONDS = (5, 30, 120, 600, 1800, 2 * HOUR, 5 * HOUR, 10 * HOUR, DAY, DAY)
KEPT_SECONDS = 30 * DAY  # how long a finished delivery stays listed


def sending(platform: Platform) -> AbstractContextManager[None]:
    """Send queued events in the background for as long as the context is open."""
    return reconciler(platform.db, WebhookRow, partial(step, platform), threads=SENDERS, per_owner=SENDERS_PER_TENANT)


def step(platform: Platform, lease: Lease[WebhookRow]) -> float | None:
    """Send the webhook's next due event. Return the seconds until the next step, or None if no event is queued."""
    of_webhook = col(DeliveryRow.webhook_id) == lease.row.id
    with platform.db.read() as session:
        waiting = select(DeliveryRow).where(of_webhook, col(DeliveryRow.due_at).is_not(None))
        delivery = session.exec(waiting.order_by(col(DeliveryRow.due_at)).limit(1)).first()
    if not delivery:
        return None
    wait = (delivery.due_at or 0) - time.time()
    if wait > 0:
        return wait
    error = _send(platform.settings, lease.row, delivery)
    with lease.write() as (session, _):
        if row := session.get(DeliveryRow, delivery.id):
            will_retry = error and row.tries < len(RETRY_SECONDS)
            row.due_at = time.time() + RETRY_SECONDS[row.tries] if will_retry else None
            row.tries += 1
            row.error = error
        old = col(DeliveryRow.created_at) < time.time() - KEPT_SECONDS
        session.exec(delete(DeliveryRow).where(of_webhook, old, col(DeliveryRow.due_at).is_(None)))
    return 0


def _send(settings: Settings, webhook: WebhookRow, delivery: DeliveryRow) -> str | None:
    """Sign and send one event. Return what went wrong, or None on success.

    The destination is checked at each try, since the operator may have removed it from the allowlist.
    """
    event = {"id": delivery.id, "object": "event", "created_at": int(delivery.created_at), "type": delivery.type}
    body = to_json({**event, "data": delivery.data})
    now = int(time.time())
    try:
        url = destinations.allowed(settings, webhook.url)
        signer = Webhook(cipher(settings).decrypt(webhook.sealed_secret).decode())
        headers = {
            "Content-Type": "application/json",
            "webhook-id": delivery.id,
            "webhook-timestamp": str(now),
            "webhook-signature": signer.sign(delivery.id, datetime.fromtimestamp(now, UTC), body.decode()),
        }
        status = asyncio.run(_post(url, body, headers))
    except ApiError as error:
        return error.message
    except InvalidToken:
        return "The webhook's secret was encrypted under another TUNERY_SECRET_KEY. Create the webhook again."
    except (aiohttp.ClientError, TimeoutError) as error:
        return f"The URL could not be reached, or did not answer in {TIMEOUT_SECONDS} seconds ({type(error).__name__})."
    return None if 200 <= status < 300 else f"It answered {status}."


async def _post(url: URL, body: bytes, headers: dict[str, str]) -> int:
    """POST the body and return the HTTP status. A redirect is not followed, since it could lead anywhere."""
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)) as http,
        http.post(url, data=body, headers=headers, allow_redirects=False) as response,
    ):
        return response.status
