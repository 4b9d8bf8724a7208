"""The operations of `client.usage`, `client.billing` and `client.prices`.

Amounts are in micro-dollars, which are millionths of a dollar. A month is written as in 2026-03, is counted in UTC, and
defaults to the current month. A meter is one kind of usage, such as input tokens.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from tunery.schemas.base import Deleted, Page
from tunery.schemas.billing import (
    Account,
    Adjustment,
    Batch,
    LedgerArchive,
    Link,
    OneOffInvoice,
    Price,
    Quote,
    Reconciliation,
    Statement,
    StripeObject,
)
from tunery.schemas.usage import Grouping, Usage
from tunery.sdk.transport.plans import Plan, Request, delete_at, fetch, fetch_all, path_of, poll


class UsageOptions(TypedDict, total=False):
    start: datetime | None
    end: datetime | None  # The period stops just before this time.
    job_id: str | None
    key_id: str | None
    model: str | None
    meter: str | None
    group_by: Sequence[Grouping]


def get_usage(**options: Unpack[UsageOptions]) -> Plan[Usage]:
    """Return your usage and its cost by meter and model, and also by whatever `group_by` names."""
    return fetch(Usage, Request("GET", "/usage", _query(options)))


def export_usage(
    path: str | os.PathLike[str], *, key_totals: bool = False, **options: Unpack[UsageOptions]
) -> Plan[Path]:
    """Save the lines that `usage.get` returns as a CSV file, or with `key_totals` one row for each key."""
    return _save(Request("GET", "/usage/export", _query(options) | {"key_totals": key_totals or None}), path)


def get_account() -> Plan[Account]:
    """Return this month's spending, the caps and the state of the subscription."""
    return fetch(Account, Request("GET", "/billing"))


def set_cap(monthly_cap_micros: int | None) -> Plan[Account]:
    """Set the most that your account may spend in a month, in millionths of a dollar. None removes your cap."""
    return fetch(Account, Request("PATCH", "/billing", json={"monthly_cap_micros": monthly_cap_micros}))


def get_statement(month: str | None = None) -> Plan[Statement]:
    return fetch(Statement, Request("GET", path_of("billing", "statements", _month(month))))


def export_statement(path: str | os.PathLike[str], month: str | None = None) -> Plan[Path]:
    """Save a month's statement as a CSV file."""
    return _save(Request("GET", path_of("billing", "statements", _month(month), "export")), path)


def list_quotes() -> Plan[list[Quote]]:
    """List the prices that you pay now, and each change that is scheduled."""
    return fetch_all(Quote, "/billing/prices")


def open_checkout() -> Plan[Link]:
    """Return a link to Stripe's page for starting a subscription."""
    return fetch(Link, Request("POST", "/billing/checkout"))


def open_portal() -> Plan[Link]:
    """Return a link to Stripe's page for invoices, the payment method and cancelling."""
    return fetch(Link, Request("POST", "/billing/portal"))


def adjust(tenant: str, amount_micros: int, reason: str, *, job_id: str | None = None) -> Plan[Adjustment]:
    """Add an amount to a tenant's bill. A negative amount is a credit."""
    body = {"amount_micros": amount_micros, "reason": reason, "job_id": job_id}
    return fetch(
        Adjustment, Request("POST", path_of("admin", "tenants", tenant, "adjustments"), json=body, creates=True)
    )


def list_statements(month: str | None = None) -> Plan[list[Statement]]:
    """List every tenant's statement for a month."""
    return fetch_all(Statement, path_of("admin", "statements", _month(month)))


def export_statements(path: str | os.PathLike[str], month: str | None = None) -> Plan[Path]:
    """Save every tenant's statement for a month as a CSV file."""
    return _save(Request("GET", path_of("admin", "statements", _month(month), "export")), path)


def set_up_stripe() -> Plan[list[StripeObject]]:
    """Create the meters, products, prices and portal that Tunery needs in Stripe. This is safe to repeat."""
    return (yield from fetch(Page[StripeObject], Request("POST", "/admin/stripe/setup"))).data


def reconcile(month: str | None = None, *, tenant: str | None = None) -> Plan[Reconciliation]:
    """Compare a month of Tunery's ledger with what Stripe has recorded, and return the differences."""
    path = path_of("admin", "stripe", "reconcile", _month(month))
    return fetch(Reconciliation, Request("POST", path, {"tenant": tenant}, slow=True))


def resend(batch_id: str) -> Plan[Batch]:
    """Send a batch of usage that `reconcile` names to Stripe again. This is refused unless Stripe is missing it."""
    return fetch(Batch, Request("POST", path_of("admin", "stripe", "batches", batch_id, "resend")))


def invoice(tenant: str, month: str, *, already_billed_micros: int | None = None) -> Plan[OneOffInvoice]:
    """Have Stripe invoice what the end of a subscription left on no invoice. A repeat bills nothing twice.

    `already_billed_micros` is how much of that was billed some other way. The invoice deducts it.
    """
    path = path_of("admin", "tenants", tenant, "invoices", month)
    return fetch(OneOffInvoice, Request("POST", path, {"already_billed_micros": already_billed_micros}, slow=True))


def archive(month: str) -> Plan[LedgerArchive]:
    """Start moving a settled month's charges to the blob store. No report changes, and this is safe to repeat."""
    return fetch(LedgerArchive, Request("POST", path_of("admin", "ledger", "archives", month)))


def wait_for_archive(
    month: str, *, on_poll: Callable[[LedgerArchive], None] | None = None, timeout: float | None = None
) -> Plan[LedgerArchive]:
    """Wait until a month is archived, or until all that is left of it is waiting to be settled."""
    request = Request("GET", path_of("admin", "ledger", "archives", month))
    return poll(lambda: fetch(LedgerArchive, request), lambda latest: latest.status != "archiving", on_poll, timeout)


def list_archives() -> Plan[list[LedgerArchive]]:
    """List the months that are archived or being archived, latest first."""
    return fetch_all(LedgerArchive, "/admin/ledger/archives")


def set_price(
    rates: Mapping[str, int],
    *,
    model: str | None = None,
    hardware_profile: Literal["cpu", "gpu"] | None = None,
    effective_at: datetime | None = None,
) -> Plan[Price]:
    """Change prices, now or from `effective_at`. `rates` maps each meter to micro-dollars per million units."""
    when = int(effective_at.timestamp()) if effective_at else None
    body = {"rates": dict(rates), "model": model, "hardware_profile": hardware_profile, "effective_at": when}
    return fetch(Price, Request("POST", "/admin/prices", json=body, creates=True))


def list_prices() -> Plan[list[Price]]:
    """List the entries of the price book, latest first."""
    return fetch_all(Price, "/admin/prices")


def withdraw_price(price_id: str) -> Plan[Deleted]:
    """Withdraw a price. This works only if the price has not yet taken effect."""
    return delete_at("admin", "prices", price_id)


def _query(options: Mapping[str, Any]) -> dict[str, Any]:
    times = {f"{name}_time": int(options[name].timestamp()) for name in ("start", "end") if options.get(name)}
    return {name: value for name, value in options.items() if name not in ("start", "end")} | times


def _month(month: str | None) -> str:
    return month or datetime.now(UTC).strftime("%Y-%m")


def _save(request: Request, path: str | os.PathLike[str]) -> Plan[Path]:
    content = yield request
    Path(path).write_bytes(content)
    return Path(path)
