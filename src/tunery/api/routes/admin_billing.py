"""The operator's routes for prices, credits, statements and Stripe."""

from fastapi import Response

from tunery.api.routing import ChangesNames, IdempotencyKey, ShortPaging, ThePlatform, new_router
from tunery.billing import adjustments, prices, statements
from tunery.billing.stripe import reconciling, resending, setup
from tunery.schemas.base import Deleted, Page
from tunery.schemas.billing import (
    Adjustment,
    AdjustmentRequest,
    Batch,
    Month,
    Price,
    PriceRequest,
    Reconciliation,
    Statement,
    StripeObject,
)

router = new_router("/v1/admin", "admin")


@router.post("/prices", dependencies=[ChangesNames])
def set_price(platform: ThePlatform, body: PriceRequest, idempotency_key: IdempotencyKey = None) -> Price:
    return prices.set_price(platform, body, idempotency_key)


@router.get("/prices")
def list_prices(platform: ThePlatform, paging: ShortPaging) -> Page[Price]:
    return prices.list_prices(platform, paging)


@router.delete("/prices/{price_id}", dependencies=[ChangesNames])
def withdraw_price(platform: ThePlatform, price_id: str) -> Deleted:
    """Only one that has yet to take effect."""
    return prices.withdraw_price(platform, price_id)


@router.post("/tenants/{tenant}/adjustments")
def adjust(
    platform: ThePlatform, tenant: str, body: AdjustmentRequest, idempotency_key: IdempotencyKey = None
) -> Adjustment:
    return adjustments.adjust(platform, tenant, body, idempotency_key)


@router.get("/statements/{month}")
def list_statements(platform: ThePlatform, month: Month) -> Page[Statement]:
    return statements.all_statements(platform, month)


@router.get("/statements/{month}/export")
def export_statements(platform: ThePlatform, month: Month) -> Response:
    return Response(b"".join(statements.as_csv(list_statements(platform, month).data)), media_type="text/csv")


@router.post("/stripe/setup")
def set_up_stripe(platform: ThePlatform) -> Page[StripeObject]:
    return setup.set_up(platform.settings)


@router.post("/stripe/reconcile/{month}")
def reconcile(platform: ThePlatform, month: Month, tenant: str | None = None) -> Reconciliation:
    """It sends nothing. A batch in doubt that Stripe turns out to have is marked as sent."""
    return reconciling.reconcile(platform, month, tenant)


@router.post("/stripe/batches/{batch_id}/resend")
def resend_batch(platform: ThePlatform, batch_id: str) -> Batch:
    return resending.resend(platform, batch_id)
