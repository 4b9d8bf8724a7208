"""Reads what Stripe has invoiced for a month in which, or before which, one of a tenant's subscriptions ended.

Stripe's meters go on counting usage that no invoice will ever hold. A cancellation in mid-period discards the period's
usage, unless whoever cancelled asked for a final invoice, and any cancellation stops a draft from being finalised. A
subscription does not say which of these happened, so the invoices' own lines are added up.
"""

from collections import Counter
from dataclasses import dataclass, field

import stripe

from tunery.billing import months
from tunery.billing.stripe import batches, subscriptions
from tunery.billing.stripe.client import stripe_name
from tunery.billing.stripe.tables import CustomerRow
from tunery.core.settings import HOUR

# The longest for which Stripe keeps a month's invoice as a draft, which a cancellation would then leave as one.
DRAFT_SECONDS = 72 * HOUR
# How long Stripe is given, after a subscription's end, to create its final invoice.
FINAL_INVOICE_SECONDS = HOUR
METER_KEY = "tunery_meter"  # the metadata key that gives the meter of a one-off invoice's item
ALREADY_BILLED = "already_billed"  # stands for the meter on the item that deducts what was billed some other way
_METERS_BY_PRODUCT = {stripe_name(meter): meter for meter in batches.METERS}


@dataclass
class Invoiced:
    """What a customer's invoices hold of one month, apart from the invoices of subscriptions that outlast it."""

    continuing: list[list[int]]  # the start and end of each subscription that outlasts the month
    ended_at: int | None  # when the last of the others ended
    customer_deleted: bool = False  # if so, its invoices are not read
    balance: int = 0  # the micro-dollars that it owes in its balance, if the month saw its last subscription end
    micros: Counter[str] = field(default_factory=Counter)  # on finalised invoices, by meter
    lines: Counter[str] = field(default_factory=Counter)  # how many lines make up each of those amounts
    drafts: list[str] = field(default_factory=list)  # the ids of subscriptions' invoices that are not finalised
    straddling: list[str] = field(default_factory=list)  # the ids of invoices that mix this month with another
    others: list[str] = field(default_factory=list)  # the ids of invoices since, with charges that are not Tunery's
    one_off_count: int = 0
    one_off_draft: str | None = None  # the id of a one-off invoice that was begun and not finalised
    on_one_off_draft: Counter[str] = field(default_factory=Counter)  # in micro-dollars, by meter

    def continues_at(self, timestamp: float) -> bool:
        """Return whether a subscription that outlasts the month bills usage of this time."""
        return any(start <= timestamp < end for start, end in self.continuing)


def read(client: stripe.StripeClient, customer: CustomerRow, month: str) -> Invoiced:
    start, end = months.bounds(month)
    cutoff = end + DRAFT_SECONDS
    account = client.v1.customers.retrieve(customer.id)
    deleted = subscriptions.is_deleted(account)
    found = [] if deleted else subscriptions.list_subscriptions(client, customer.id)
    periods = subscriptions.ended_now(customer.periods) if deleted else subscriptions.periods_of(found)
    invoiced = Invoiced(
        continuing=[period for period in periods if period[1] > cutoff],
        ended_at=max((until for _, until in periods if until <= cutoff), default=None),
        customer_deleted=deleted,
    )
    if deleted or invoiced.ended_at is None:
        return invoiced
    if not invoiced.continuing and start < invoiced.ended_at <= end:
        invoiced.balance = (account.balance or 0) * batches.CENT
    ended_ids = {each.id for each in found if each.ended_at and each.ended_at <= cutoff}
    invoices = client.v1.invoices.list({"customer": customer.id, "created": {"gte": start}, "limit": 100})
    for invoice in invoices.auto_paging_iter():
        # An invoice that the operator voided still counts, as forgiven, unless a revision has taken its place.
        if invoice.status == "void" and invoice.latest_revision:
            continue
        details = invoice.parent and invoice.parent.subscription_details
        one_off_month = invoice.metadata and invoice.metadata.to_dict().get(subscriptions.ONE_OFF_MARK)
        if one_off_month:
            if one_off_month == month:
                _add_one_off_invoice(client, invoiced, invoice)
            continue
        lines = _lines(client, invoice)
        if details and details.subscription in ended_ids:
            _add_subscription_invoice(invoiced, invoice, lines, start, end)
        if invoice.status != "void" and any(line.amount > 0 and not (details and _meter(line)) for line in lines):
            invoiced.others.append(invoice.id)
    return invoiced


def _lines(client: stripe.StripeClient, invoice: stripe.Invoice) -> list[stripe.InvoiceLineItem]:
    if not invoice.lines.has_more:
        return invoice.lines.data
    return list(client.v1.invoices.line_items.list(invoice.id, {"limit": 100}).auto_paging_iter())


def _meter(line: stripe.InvoiceLineItem) -> str | None:
    price = line.pricing and line.pricing.price_details
    return _METERS_BY_PRODUCT.get(price.product) if price else None


def _add_subscription_invoice(
    invoiced: Invoiced, invoice: stripe.Invoice, lines: list[stripe.InvoiceLineItem], start: int, end: int
) -> None:
    for line in lines:
        meter = _meter(line)
        if not meter or line.period.start >= end or line.period.end <= start:
            continue
        if invoice.status == "draft":
            invoiced.drafts.append(invoice.id)
        elif line.period.start < start or line.period.end > end:
            invoiced.straddling.append(invoice.id)
        else:
            invoiced.micros[meter] += line.amount * batches.CENT
            invoiced.lines[meter] += 1


def _add_one_off_invoice(client: stripe.StripeClient, invoiced: Invoiced, invoice: stripe.Invoice) -> None:
    invoiced.one_off_count += 1
    amounts: Counter[str] = Counter()
    for line in _lines(client, invoice):
        if METER_KEY in line.metadata:
            amounts[line.metadata[METER_KEY]] += line.amount * batches.CENT
    if invoice.status == "draft":
        invoiced.one_off_draft = invoice.id
        invoiced.on_one_off_draft = amounts
    else:
        invoiced.micros.update(amounts)
