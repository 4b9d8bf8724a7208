"""Sends a webhook's events, one at a time, so that a slow receiver takes no more than its turn."""

import asyncio
import time
from datetime import UTC, datetime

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
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.settings import DAY, HOUR, Settings

SENDERS = 4
TIMEOUT_SECONDS = 10  # less than a lease
RETRY_SECONDS = (5, 30, 120, 600, 1800, 2 * HOUR, 5 * HOUR, 10 * HOUR, DAY, DAY)
KEPT_SECONDS = 30 * DAY


def step(platform: Platform, lease: Lease[WebhookRow]) -> float | None:
    own = col(DeliveryRow.webhook_id) == lease.row.id
    with platform.db.read() as session:
        waiting = select(DeliveryRow).where(own, col(DeliveryRow.due_at).is_not(None))
        delivery = session.exec(waiting.order_by(col(DeliveryRow.due_at)).limit(1)).first()
    if not delivery:
        return None
    if (wait := (delivery.due_at or 0) - time.time()) > 0:
        return wait
    error = _send(platform.settings, lease.row, delivery)
    with lease.write() as (session, _):
        if row := session.get(DeliveryRow, delivery.id):
            again = error and row.tries < len(RETRY_SECONDS)
            row.due_at = time.time() + RETRY_SECONDS[row.tries] if again else None
            row.tries, row.error = row.tries + 1, error
        old = col(DeliveryRow.created_at) < time.time() - KEPT_SECONDS
        session.exec(delete(DeliveryRow).where(own, old, col(DeliveryRow.due_at).is_(None)))
    return 0


def _send(settings: Settings, webhook: WebhookRow, delivery: DeliveryRow) -> str | None:
    """What went wrong, if anything. The destination is checked at each try, since the operator may withdraw it."""
    event = {"id": delivery.id, "object": "event", "created_at": int(delivery.created_at), "type": delivery.type}
    body, now = to_json({**event, "data": delivery.data}), int(time.time())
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
        return "Its secret was encrypted under another TUNERY_SECRET_KEY. Create the webhook again."
    except (aiohttp.ClientError, TimeoutError) as error:
        return f"It could not be reached, or did not answer in {TIMEOUT_SECONDS} seconds ({type(error).__name__})."
    return None if 200 <= status < 300 else f"It answered {status}."


async def _post(url: URL, body: bytes, headers: dict[str, str]) -> int:
    """A redirect is not followed, since it could lead anywhere."""
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)) as http,
        http.post(url, data=body, headers=headers, allow_redirects=False) as response,
    ):
        return response.status
