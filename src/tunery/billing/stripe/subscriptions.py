"""Starts a tenant's Stripe subscription, and keeps track of its status.

A webhook only says that something has changed. The current state is then read from Stripe, so the order in which
webhooks arrive does not matter.
"""

import time
from collections.abc import Sequence

import stripe
from sqlalchemy import delete
from sqlmodel import Session, col, select

from tunery.accounts.tables import TenantRow
from tunery.accounts.webhooks import service as webhooks
from tunery.billing.stripe import setup
from tunery.billing.stripe.client import client_for_route
from tunery.billing.stripe.tables import CustomerRow
from tunery.core.errors import ApiError
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.settings import DAY, Settings
from tunery.schemas.billing import Link
from tunery.schemas.usage import END_OF_TIME

# The metadata key that marks a customer or a subscription as Tunery's.
MARK = "tunery_tenant"
# The metadata key that marks a one-off invoice, and gives its month.
ONE_OFF_MARK = "tunery_month"


def customer_of(session: Session, tenant_id: str) -> CustomerRow | None:
    return session.exec(select(CustomerRow).where(CustomerRow.tenant_id == tenant_id)).first()


def checkout(platform: Platform, tenant_id: str, return_url: str | None = None) -> Link:
    """Return the link to Stripe's Checkout page, where the tenant subscribes.

    Only one Checkout is ever open for a tenant, since two subscriptions would each bill all of its usage.
    `return_url` takes the place of the operator's, and an open Checkout that would return elsewhere is replaced.
    """
    back = return_url or platform.settings.stripe_return_url or ""
    with client_for_route(platform.settings) as client:
        prices = setup.price_ids(client)
        customer_id = _ensure_customer(platform, client, tenant_id)
        sessions = client.v1.checkout.sessions.list({"customer": customer_id, "limit": 100}).data
        latest = next((session for session in sessions if session.client_reference_id == tenant_id), None)
        if any(
            not subscription.ended_at for subscription in list_subscriptions(client, customer_id, with_incomplete=True)
        ):
            raise ApiError(409, "You have a subscription. To manage it: tunery billing portal", code="subscribed")
        _require_no_debt(client, customer_id)
        if return_url and latest and latest.status == "open" and latest.success_url != return_url:
            latest = client.v1.checkout.sessions.expire(latest.id)
        if not latest or latest.status != "open":
            latest = client.v1.checkout.sessions.create(
                {
                    "mode": "subscription",
                    "customer": customer_id,
                    "client_reference_id": tenant_id,
                    "line_items": [{"price": price} for price in prices],
                    "subscription_data": {
                        "metadata": {MARK: tenant_id},
                        "billing_cycle_anchor_config": {"day_of_month": 1, "hour": 0, "minute": 0, "second": 0},
                    },
                    "success_url": back,
                    "cancel_url": back,
                },
                # Requests that race share this key. It changes each minute, or Stripe would replay a 500 for a day.
                {"idempotency_key": f"checkout-{customer_id}-{latest and latest.id}-{time.time() // 60:.0f}"},
            )
        return Link(url=latest.url)


def portal(platform: Platform, tenant_id: str, return_url: str | None = None) -> Link:
    """Return the link to Stripe's billing portal, where the tenant manages its invoices, card and subscription."""
    with client_for_route(platform.settings) as client:
        with platform.db.read() as session:
            customer = customer_of(session, tenant_id)
        configuration = customer and setup.portal_id(client)
        if not (customer and configuration):
            raise ApiError(
                409, "You have no subscription. To start one: tunery billing checkout", code="not_subscribed"
            )
        portal_session = client.v1.billing_portal.sessions.create(
            {
                "customer": customer.id,
                "configuration": configuration,
                "return_url": return_url or platform.settings.stripe_return_url or "",
            }
        )
        return Link(url=portal_session.url)


def refresh(settings: Settings, client: stripe.StripeClient, lease: Lease[CustomerRow]) -> None:
    """Read a customer's subscriptions from Stripe, store their status, and set or lift the tenant's suspension."""
    deleted = is_deleted(client.v1.customers.retrieve(lease.row.id))
    subscriptions = [] if deleted else list_subscriptions(client, lease.row.id)
    with lease.write() as (session, row):
        # Deleting a customer cancels its subscriptions.
        statuses = ["canceled" for _ in row.periods] if deleted else [each.status for each in subscriptions]
        status = overall_status(statuses)
        tenant = session.get_one(TenantRow, row.tenant_id)
        tenant.payment_stops_at = suspension_time(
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
        row.status = status
        row.periods = ended_now(row.periods) if deleted else periods_of(subscriptions)
        row.frozen_at = 0  # export at once, since the change may be about to close an invoice
        row.refreshed_at = time.time()
        row.notices_seen = lease.row.notices


def is_deleted(customer: stripe.Customer) -> bool:
    return "deleted" in customer


def periods_of(subscriptions: Sequence[stripe.Subscription]) -> list[list[int]]:
    return sorted([subscription.start_date, subscription.ended_at or END_OF_TIME] for subscription in subscriptions)


def ended_now(periods: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return the periods, with those that are still open ending now."""
    return [[start, min(end, int(time.time()))] for start, end in periods]


def overall_status(statuses: Sequence[str]) -> str:
    """Reduce Stripe's statuses of a customer's subscriptions to "active", "past_due", "cancelled" or "none"."""
    if {"active", "trialing"} & set(statuses):
        return "active"
    if set(statuses) - {"canceled"}:
        return "past_due"
    return "cancelled" if statuses else "none"


def suspension_time(status: str, earlier: float | None, now: float, grace: float) -> float | None:
    """Return when the tenant is to be suspended, if at all.

    `earlier` is the time that was already set. A further failed payment never extends the `grace` period past it.
    """
    if status in ("none", "active"):
        return None
    return min(earlier or END_OF_TIME, now + (grace if status == "past_due" else 0))


def list_subscriptions(
    client: stripe.StripeClient, customer_id: str, with_incomplete: bool = False
) -> list[stripe.Subscription]:
    """List the customer's subscriptions to Tunery. The operator may sell the same customer other things."""
    subscriptions = client.v1.subscriptions.list(
        {"customer": customer_id, "status": "all", "limit": 100}
    ).auto_paging_iter()
    excluded = {"incomplete_expired"} if with_incomplete else {"incomplete_expired", "incomplete"}
    return [
        subscription
        for subscription in subscriptions
        if MARK in subscription.metadata and subscription.status not in excluded
    ]


def _require_no_debt(client: stripe.StripeClient, customer_id: str) -> None:
    """Refuse a tenant with an unpaid invoice. A new subscription takes no payment up front, yet lifts a suspension."""
    for invoice in client.v1.invoices.list({"customer": customer_id, "status": "open"}).auto_paging_iter():
        if invoice.attempted or (invoice.metadata and ONE_OFF_MARK in invoice.metadata):
            raise ApiError(409, f"Pay your open invoice first: {invoice.hosted_invoice_url}", code="unpaid_invoice")


def _ensure_customer(platform: Platform, client: stripe.StripeClient, tenant_id: str) -> str:
    """Return the id of the tenant's customer. One that was deleted in Stripe is replaced, if it never subscribed."""
    with platform.db.read() as session:
        earlier = customer_of(session, tenant_id)
        name = session.get_one(TenantRow, tenant_id).name
    if earlier and not is_deleted(client.v1.customers.retrieve(earlier.id)):
        return earlier.id
    if earlier and earlier.periods:
        message = "Your customer record was deleted in Stripe, so you cannot subscribe. Ask the operator."
        raise ApiError(409, message, code="customer_deleted")
    customer = client.v1.customers.create({"name": name, "metadata": {MARK: tenant_id}})
    with platform.db.write() as session:  # if two requests each created a customer, the first to get here wins
        if earlier:
            session.exec(delete(CustomerRow).where(col(CustomerRow.id) == earlier.id))
        row = customer_of(session, tenant_id) or CustomerRow(
            id=customer.id, tenant_id=tenant_id, next_run_at=time.time()
        )
        session.add(row)
        return row.id
