"""A tenant's subscription: starting it, and following what becomes of it.

A webhook only says that something has changed. What holds is then read from Stripe, so their order cannot matter.
"""

import time
from collections.abc import Sequence

import stripe
from sqlmodel import Session, select

from tunery.accounts.tables import TenantRow
from tunery.accounts.webhooks import service as webhooks
from tunery.billing.stripe import setup
from tunery.billing.stripe.client import asking
from tunery.billing.stripe.tables import CustomerRow
from tunery.core.errors import ApiError
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.settings import DAY, Settings
from tunery.schemas.billing import Link
from tunery.schemas.usage import END_OF_TIME

MARK = "tunery_tenant"


def customer_of(session: Session, tenant_id: str) -> CustomerRow | None:
    return session.exec(select(CustomerRow).where(CustomerRow.tenant_id == tenant_id)).first()


def checkout(platform: Platform, tenant_id: str) -> Link:
    """Only one Checkout is ever open for a tenant, since two subscriptions would each bill all of its usage."""
    with asking(platform.settings) as client:
        prices, customer_id = setup.price_ids(client), _ensure_customer(platform, client, tenant_id)
        sessions = client.v1.checkout.sessions.list({"customer": customer_id, "limit": 100}).data
        last = next((each for each in sessions if each.client_reference_id == tenant_id), None)
        if any(not each.ended_at for each in _subscriptions(client, customer_id, unconfirmed=True)):
            raise ApiError(409, "You have a subscription. To manage it: tunery billing portal", code="subscribed")
        _require_no_debt(client, customer_id)
        if not last or last.status != "open":
            last = client.v1.checkout.sessions.create(
                {
                    "mode": "subscription",
                    "customer": customer_id,
                    "client_reference_id": tenant_id,
                    "line_items": [{"price": price} for price in prices],
                    "subscription_data": {
                        "metadata": {MARK: tenant_id},
                        "billing_cycle_anchor_config": {"day_of_month": 1, "hour": 0, "minute": 0, "second": 0},
                    },
                    "success_url": platform.settings.stripe_return_url or "",
                    "cancel_url": platform.settings.stripe_return_url or "",
                },
                # The same for requests that race, and new each minute, or Stripe would replay a 500 for a day.
                {"idempotency_key": f"checkout-{customer_id}-{last and last.id}-{time.time() // 60:.0f}"},
            )
        return Link(url=last.url)


def portal(platform: Platform, tenant_id: str) -> Link:
    with asking(platform.settings) as client:
        with platform.db.read() as session:
            customer = customer_of(session, tenant_id)
        if not (customer and (configuration := setup.portal_id(client))):
            raise ApiError(
                409, "You have no subscription. To start one: tunery billing checkout", code="not_subscribed"
            )
        opened = client.v1.billing_portal.sessions.create(
            {
                "customer": customer.id,
                "configuration": configuration,
                "return_url": platform.settings.stripe_return_url or "",
            }
        )
        return Link(url=opened.url)


def refresh(settings: Settings, client: stripe.StripeClient, lease: Lease[CustomerRow]) -> None:
    found = _subscriptions(client, lease.row.id)
    with lease.write() as (session, row):
        status, tenant = standing([each.status for each in found]), session.get_one(TenantRow, row.tenant_id)
        tenant.payment_stops_at = stops_at(
            status, tenant.payment_stops_at, time.time(), settings.payment_grace_days * DAY
        )
        if status != row.status:
            suspends_at = (
                int(tenant.payment_stops_at) if tenant.payment_stops_at and not tenant.payment_exempt else None
            )
            webhooks.emit(
                session,
                tenant.id,
                "subscription.changed",
                {"id": tenant.id, "status": status, "suspends_at": suspends_at},
            )
        row.status, row.periods = status, sorted([each.start_date, each.ended_at or END_OF_TIME] for each in found)
        row.frozen_at = 0  # at once, since what has changed may be about to close an invoice
        row.refreshed_at, row.notices_seen = time.time(), lease.row.notices


def standing(statuses: Sequence[str]) -> str:
    if {"active", "trialing"} & set(statuses):
        return "active"
    return "past_due" if set(statuses) - {"canceled"} else "cancelled" if statuses else "none"


def stops_at(status: str, earlier: float | None, now: float, grace: float) -> float | None:
    """A further failure never lengthens the grace."""
    if status in ("none", "active"):
        return None
    return min(earlier or END_OF_TIME, now + (grace if status == "past_due" else 0))


def _subscriptions(
    client: stripe.StripeClient, customer_id: str, unconfirmed: bool = False
) -> list[stripe.Subscription]:
    """Tunery's own. The operator may sell the same customer other things."""
    listed = client.v1.subscriptions.list({"customer": customer_id, "status": "all", "limit": 100}).auto_paging_iter()
    left_out = {"incomplete_expired"} if unconfirmed else {"incomplete_expired", "incomplete"}
    return [each for each in listed if MARK in each.metadata and each.status not in left_out]


def _require_no_debt(client: stripe.StripeClient, customer_id: str) -> None:
    """A new subscription takes no payment at its start, and would lift a suspension."""
    for invoice in client.v1.invoices.list({"customer": customer_id, "status": "open"}).auto_paging_iter():
        if invoice.attempted:
            raise ApiError(409, f"Pay your open invoice first: {invoice.hosted_invoice_url}", code="unpaid_invoice")


def _ensure_customer(platform: Platform, client: stripe.StripeClient, tenant_id: str) -> str:
    with platform.db.read() as session:
        if row := customer_of(session, tenant_id):
            return row.id
        name = session.get_one(TenantRow, tenant_id).name
    made = client.v1.customers.create({"name": name, "metadata": {MARK: tenant_id}})
    with platform.db.write() as session:  # of two that were made at once, the first to get here is used
        row = customer_of(session, tenant_id) or CustomerRow(id=made.id, tenant_id=tenant_id, next_run_at=time.time())
        session.add(row)
        return row.id
