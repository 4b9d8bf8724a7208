"""Stripe's webhooks: each is verified and noted once, and acted on by a reconciler."""

import logging
import time
from contextlib import suppress
from typing import Any

import stripe
from pydantic import BaseModel, Field, ValidationError
from sqlalchemy import delete
from sqlmodel import col

from tunery.billing.stripe.client import complaint, connect
from tunery.billing.stripe.tables import BatchRow, CustomerRow, NoticeRow
from tunery.core.errors import ApiError
from tunery.core.leases import Lease, wake
from tunery.core.platform import Platform
from tunery.core.settings import DAY, Settings

log = logging.getLogger(__name__)

METER_ERRORS = ("v1.billing.meter.error_report_triggered", "v1.billing.meter.no_meter_found")
KEPT_SECONDS = 30 * DAY  # for as long as Stripe keeps the event
RETRY_SECONDS = 60


class _Subject(BaseModel):
    customer: object = None


class _Data(BaseModel):
    object: _Subject = _Subject()


class _Notice(BaseModel):
    """What snapshot events and thin ones have in common."""

    id: str = Field(max_length=255)
    type: str = Field(max_length=255)
    data: _Data = _Data()


def receive(platform: Platform, body: bytes, signature: str | None) -> None:
    _verify(platform.settings, body, signature)
    try:
        notice = _Notice.model_validate_json(body)
    except ValidationError:
        raise ApiError(400, "The body is not one of Stripe's events.") from None
    with platform.db.write() as session:
        if session.get(NoticeRow, notice.id):
            return
        session.exec(delete(NoticeRow).where(col(NoticeRow.created_at) < time.time() - KEPT_SECONDS))
        session.add(
            NoticeRow(id=notice.id, type=notice.type, next_run_at=time.time() if notice.type in METER_ERRORS else None)
        )
        if customer := session.get(CustomerRow, str(notice.data.object.customer)):
            customer.notices += 1
            wake(customer)


def step(platform: Platform, lease: Lease[NoticeRow]) -> float | None:
    """Marks the batches that a report names. It names only a sample, and reconciling finds the rest."""
    try:
        event: Any = connect(platform.settings).v2.core.events.retrieve(lease.row.id)
    except stripe.StripeError as error:
        log.warning("%s could not be fetched: Stripe %s", lease.row.id, complaint(error))
        return None if error.http_status == 404 else RETRY_SECONDS
    log.error("Stripe has refused meter events that it had taken (%s). Run: tunery billing reconcile", event.id)
    with lease.write() as (session, _):
        for kind in event.data.reason.error_types:
            for sample in kind.sample_errors:
                named = sample.request.identifier.split(".")[:2]
                if (batch := session.get(BatchRow, named[0])) and batch.identifier == ".".join(named):
                    batch.status, batch.error = "rejected", f"{kind.code}: {sample.error_message:.500}"
    return None


def _verify(settings: Settings, body: bytes, signature: str | None) -> None:
    """Snapshot events and thin ones come from two destinations, each with a secret of its own."""
    connect(settings)
    listed = settings.stripe_webhook_secrets.get_secret_value() if settings.stripe_webhook_secrets else ""
    for secret in listed.replace(",", " ").split():
        with suppress(stripe.SignatureVerificationError, UnicodeError, TypeError):  # the last if it is not ASCII
            stripe.WebhookSignature.verify_header(body, signature, secret, stripe.Webhook.DEFAULT_TOLERANCE)
            return
    raise ApiError(400, "The Stripe-Signature header is missing, too old or wrong.", code="invalid_signature")
