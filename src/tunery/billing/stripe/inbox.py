"""Receives Stripe's webhooks. Each event is verified and stored once, as a notice.

An event about a customer wakes that customer's export. A report of meter errors is fetched and acted on by `step`, a
background reconciler.
"""

import logging
import time
from contextlib import suppress
from typing import Any

import stripe
from pydantic import BaseModel, Field, ValidationError
from sqlalchemy import delete
from sqlmodel import col

from tunery.billing.stripe.client import connect, describe_error
from tunery.billing.stripe.tables import BatchRow, CustomerRow, NoticeRow
from tunery.core.errors import ApiError
from tunery.core.leases import Lease, wake
from tunery.core.platform import Platform
from tunery.core.settings import DAY, Settings

log = logging.getLogger(__name__)

METER_ERRORS = ("v1.billing.meter.error_report_triggered", "v1.billing.meter.no_meter_found")
RETENTION_SECONDS = 30 * DAY  # for as long as Stripe keeps the event
RETRY_SECONDS = 60


class _EventObject(BaseModel):
    customer: object = None


class _EventData(BaseModel):
    object: _EventObject = _EventObject()


class _Event(BaseModel):
    """The fields that Stripe's two formats, snapshot events and thin events, have in common."""

    id: str = Field(max_length=255)
    type: str = Field(max_length=255)
    data: _EventData = _EventData()


def receive(platform: Platform, body: bytes, signature: str | None) -> None:
    """Verify and store one webhook. An event that was received before is ignored."""
    _verify(platform.settings, body, signature)
    try:
        event = _Event.model_validate_json(body)
    except ValidationError:
        raise ApiError(400, "The body is not one of Stripe's events.") from None
    with platform.db.write() as session:
        if session.get(NoticeRow, event.id):
            return
        session.exec(delete(NoticeRow).where(col(NoticeRow.created_at) < time.time() - RETENTION_SECONDS))
        session.add(
            NoticeRow(id=event.id, type=event.type, next_run_at=time.time() if event.type in METER_ERRORS else None)
        )
        if customer := session.get(CustomerRow, str(event.data.object.customer)):
            customer.notices += 1
            wake(customer)


def step(platform: Platform, lease: Lease[NoticeRow]) -> float | None:
    """Fetch a report of meter errors, and mark the batches that it names as rejected.

    A report names only a sample of the refused events. `tunery billing reconcile` finds the others.
    """
    try:
        event: Any = connect(platform.settings).v2.core.events.retrieve(lease.row.id)
    except stripe.StripeError as error:
        log.warning("%s could not be fetched: Stripe %s", lease.row.id, describe_error(error))
        return None if error.http_status == 404 else RETRY_SECONDS
    log.error("Stripe has rejected meter events that it first accepted (%s). Run: tunery billing reconcile", event.id)
    with lease.write() as (session, _):
        for error_type in event.data.reason.error_types:
            for sample in error_type.sample_errors:
                # The report names the request by its idempotency key: "<batch id>.<round>.<try>".
                id_and_round = sample.request.identifier.split(".")[:2]
                batch = session.get(BatchRow, id_and_round[0])
                if batch and batch.identifier == ".".join(id_and_round):
                    batch.status = "rejected"
                    batch.error = f"{error_type.code}: {sample.error_message:.500}"
    return None


def _verify(settings: Settings, body: bytes, signature: str | None) -> None:
    """Check the signature against each secret. Snapshot events and thin events are signed with different secrets."""
    connect(settings)  # raises if Stripe is not configured
    secrets = settings.stripe_webhook_secrets.get_secret_value() if settings.stripe_webhook_secrets else ""
    for secret in secrets.replace(",", " ").split():
        with suppress(stripe.SignatureVerificationError, UnicodeError, TypeError):  # TypeError: a non-ASCII header
            stripe.WebhookSignature.verify_header(body, signature, secret, stripe.Webhook.DEFAULT_TOLERANCE)
            return
    raise ApiError(400, "The Stripe-Signature header is missing, too old or wrong.", code="invalid_signature")
