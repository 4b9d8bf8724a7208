"""The operator's price book, and the prices that a tenant is quoted from it.

The book is a list of prices, each with the time when it takes effect. `tariffs` works out a model's rates from it.
"""

import time

from sqlmodel import select

from tunery.accounts.callers import Caller
from tunery.billing import tariffs
from tunery.billing.tables import PriceRow
from tunery.catalog import service as catalog
from tunery.core import idempotency
from tunery.core.errors import ApiError
from tunery.core.ids import new_id
from tunery.core.platform import Platform
from tunery.core.scope import Paging, read_page
from tunery.schemas.base import Deleted, Page
from tunery.schemas.billing import Price, PriceRequest, Quote

# How far in the past `effective_at` may be, since a client's "now" has passed by the time its request arrives.
LEEWAY_SECONDS = 60


def set_price(platform: Platform, request: PriceRequest, idempotency_key: str | None) -> Price:
    """Add a price to the book. It takes effect now or later, never in the past."""
    rates = request.rates.model_dump(exclude_none=True)
    if not rates:
        raise ApiError(400, "rates: give at least one", "rates")
    if "storage_mb_hours" in rates and (request.model or request.hardware_profile):
        raise ApiError(400, "rates: storage has one price, so set it with no model or hardware profile", "rates")
    price_id = new_id("price-")
    with platform.db.write() as session:
        earlier_id = idempotency.replay_id(session, "prices", idempotency_key, request, price_id)
        if earlier_id:
            if not (earlier := session.get(PriceRow, earlier_id)):
                message = f"This Idempotency-Key made {earlier_id}, which has been withdrawn. Use a new key."
                raise ApiError(404, message, code="not_found")
            return _describe(earlier)
        if request.effective_at is not None and request.effective_at < time.time() - LEEWAY_SECONDS:
            message = "effective_at: a price cannot be set for the past. Omit it to start now, or give a credit."
            raise ApiError(400, message, "effective_at")
        if request.model and not catalog.latest(session, request.model):
            raise ApiError(404, f"The catalog has no model {request.model!r:.200}.", "model", "model_not_found")
        overrides = {"id": price_id, "rates": rates, "effective_at": max(request.effective_at or 0, time.time())}
        row = PriceRow.model_validate(request.model_dump() | overrides)
        session.add(row)
    return _describe(row)


def list_prices(platform: Platform, paging: Paging) -> Page[Price]:
    return read_page(platform.db, select(PriceRow), PriceRow, None, paging, _describe, by=PriceRow.effective_at)


def withdraw_price(platform: Platform, price_id: str) -> Deleted:
    """Delete a price that has not yet taken effect."""
    with platform.db.write() as session:
        if not (row := session.get(PriceRow, price_id)):
            raise ApiError(404, f"No price has the id {price_id!r:.100}.", code="not_found")
        if row.effective_at <= time.time():
            raise ApiError(409, "This price has taken effect, so it stays in the book. Set a new one.")
        session.delete(row)
    return Deleted(id=price_id, object="price")


def quotes(platform: Platform, caller: Caller) -> Page[Quote]:
    """List the current rates and each coming change, for every model that the caller may use and for storage."""
    with platform.db.read() as session:
        by_model: dict[str | None, tariffs.Tariff] = {
            row.name: tariffs.for_model(session, catalog.entry_of(row))
            for row in catalog.visible(session, caller.tenant_id).values()
            if caller.may_use_base_model(row.name)
        }
        by_model[None] = tariffs.for_storage(session)
    now = time.time()
    quoted = []
    for model, tariff in by_model.items():
        quoted.append(Quote(model=model, effective_at=None, rates=tariff.at(now)))
        for moment in tariff.change_times(now):
            rates = tariff.at(moment)
            if rates != quoted[-1].rates:
                quoted.append(Quote(model=model, effective_at=int(moment), rates=rates))
    return Page.of(quoted)


def _describe(row: PriceRow) -> Price:
    return Price(**row.model_dump(exclude={"created_at"}) | {"effective_at": int(row.effective_at)})
