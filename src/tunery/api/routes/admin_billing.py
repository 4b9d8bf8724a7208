"""The operator's routes for prices, credits, statements, archives and Stripe."""

from typing import Annotated

from fastapi import Query, Response

from tunery.api.routing import ChangesModelRoutes, IdempotencyKey, ShortPaging, ThePlatform, new_router
from tunery.billing import adjustments, prices, statements
from tunery.billing.archive import service as archives
from tunery.billing.stripe import comparison, one_off, resend, setup
from tunery.schemas.base import Deleted, Page
from tunery.schemas.billing import (
    Adjustment,
    AdjustmentRequest,
    Batch,
    LedgerArchive,
    Month,
    OneOffInvoice,
    Price,
    PriceRequest,
    Reconciliation,
    Statement,
    StripeObject,
)

router = new_router("/v1/admin", "admin")


@router.post("/prices", dependencies=[ChangesModelRoutes])
def set_price(platform: ThePlatform, body: PriceRequest, idempotency_key: IdempotencyKey = None) -> Price:
    """Add an entry to the price book. It takes effect now or at a later time, never in the past."""
    return prices.set_price(platform, body, idempotency_key)


@router.get("/prices")
def list_prices(platform: ThePlatform, paging: ShortPaging) -> Page[Price]:
    return prices.list_prices(platform, paging)


@router.delete("/prices/{price_id}", dependencies=[ChangesModelRoutes])
def withdraw_price(platform: ThePlatform, price_id: str) -> Deleted:
    """Delete an entry of the price book. An entry that has already taken effect cannot be deleted."""
    return prices.withdraw_price(platform, price_id)


@router.post("/tenants/{tenant}/adjustments")
def adjust(
    platform: ThePlatform, tenant: str, body: AdjustmentRequest, idempotency_key: IdempotencyKey = None
) -> Adjustment:
    """Credit or charge a tenant an amount, which appears on its statement for the current month."""
    return adjustments.adjust(platform, tenant, body, idempotency_key)


@router.get("/statements/{month}")
def list_statements(platform: ThePlatform, month: Month) -> Page[Statement]:
    """List the statements of all tenants for a month."""
    return statements.all_statements(platform, month)


@router.get("/statements/{month}/export")
def export_statements(platform: ThePlatform, month: Month) -> Response:
    """Download the statements of all tenants for a month, as CSV."""
    return Response(b"".join(statements.as_csv(list_statements(platform, month).data)), media_type="text/csv")


@router.post("/ledger/archives/{month}")
def archive_month(platform: ThePlatform, month: Month) -> LedgerArchive:
    """Start moving a settled month's charges to the blob store. No report changes, and it is safe to repeat."""
    return archives.archive(platform, month)


@router.get("/ledger/archives/{month}")
def get_archive(platform: ThePlatform, month: Month) -> LedgerArchive:
    return archives.get_archive(platform, month)


@router.get("/ledger/archives")
def list_archives(platform: ThePlatform, paging: ShortPaging) -> Page[LedgerArchive]:
    return archives.list_archives(platform, paging)


@router.post("/stripe/setup")
def set_up_stripe(platform: ThePlatform) -> Page[StripeObject]:
    """Create the meters, products and prices that Tunery needs in Stripe. It is safe to repeat."""
    return setup.set_up(platform.settings)


@router.post("/stripe/reconcile/{month}")
def reconcile(platform: ThePlatform, month: Month, tenant: str | None = None) -> Reconciliation:
    """Compare a month of Tunery's ledger with Stripe's totals, and explain each difference.

    Nothing is sent to Stripe. A batch whose delivery was in doubt is marked as sent if Stripe turns out to have it.
    """
    return comparison.reconcile(platform, month, tenant)


@router.post("/stripe/batches/{batch_id}/resend")
def resend_batch(platform: ThePlatform, batch_id: str) -> Batch:
    """Send a batch of usage to Stripe again. This is refused unless Stripe's totals show that the batch is missing."""
    return resend.resend(platform, batch_id)


@router.post("/tenants/{tenant}/invoices/{month}")
def invoice_tenant(
    platform: ThePlatform, tenant: str, month: Month, already_billed_micros: Annotated[int | None, Query(ge=0)] = None
) -> OneOffInvoice:
    """Have Stripe invoice the part of a month that the end of a subscription left on no invoice.

    A repeat bills nothing twice. It is refused if nothing is left. `already_billed_micros` is how much of that part
    was billed some other way, and is deducted. It must be given if another invoice may hold some of the month.
    """
    return one_off.invoice(platform, tenant, month, already_billed_micros)
