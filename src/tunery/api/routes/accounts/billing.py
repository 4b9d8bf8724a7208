"""Routes for a tenant's billing account, statements and prices, and the route that receives Stripe's webhooks."""

import asyncio
import re
from typing import Annotated

from fastapi import Depends, Header, Request, Response

from tunery.api.routing import ChangesAccess, ChangesModelRoutes, TheCaller, ThePlatform, new_router
from tunery.billing import prices, statements, status
from tunery.billing.stripe import inbox, subscriptions
from tunery.schemas.base import Page
from tunery.schemas.billing import Account, CapChange, Link, Month, Quote, Statement

router = new_router("/v1", "billing")


async def _usage_page(request: Request) -> str | None:
    """Return the address of the console's Usage page, if the request came from the console, which sends no key."""
    # The server may be behind a proxy, so only the browser's Origin header gives the console's address.
    origin = request.headers.get("origin", "")
    is_console = "authorization" not in request.headers and re.fullmatch(r"https?://[\w.:\[\]-]+", origin)
    return f"{origin}/console#/usage" if is_console else None


UsagePage = Annotated[str | None, Depends(_usage_page)]


@router.get("/billing")
def get_account(platform: ThePlatform, caller: TheCaller) -> Account:
    """Return this month's spending, the monthly caps and the state of the subscription."""
    return status.get_account(platform, caller)


@router.patch("/billing", dependencies=[ChangesAccess, ChangesModelRoutes])
def set_cap(platform: ThePlatform, caller: TheCaller, body: CapChange) -> Account:
    """Set or remove the account's monthly spending cap."""
    return status.set_cap(platform, caller, body.monthly_cap_micros)


@router.get("/billing/statements/{month}")
def get_statement(platform: ThePlatform, caller: TheCaller, month: Month) -> Statement:
    with platform.db.read() as session:
        return statements.statement(session, caller.tenant_id, month)


@router.get("/billing/statements/{month}/export")
def export_statement(platform: ThePlatform, caller: TheCaller, month: Month) -> Response:
    """Download a month's statement as CSV."""
    return Response(b"".join(statements.as_csv([get_statement(platform, caller, month)])), media_type="text/csv")


@router.get("/billing/prices")
def list_quotes(platform: ThePlatform, caller: TheCaller) -> Page[Quote]:
    """List the prices that you pay now, and each change that is scheduled."""
    return prices.quotes(platform, caller)


@router.post("/billing/checkout")
def open_checkout(platform: ThePlatform, caller: TheCaller, return_url: UsagePage) -> Link:
    """Return a link to Stripe's page for starting a subscription."""
    return subscriptions.checkout(platform, caller.tenant_id, return_url)


@router.post("/billing/portal")
def open_portal(platform: ThePlatform, caller: TheCaller, return_url: UsagePage) -> Link:
    """Return a link to Stripe's page for invoices, the payment card and cancelling."""
    return subscriptions.portal(platform, caller.tenant_id, return_url)


@router.post("/stripe/webhook", openapi_extra={"security": []})
async def receive_from_stripe(
    platform: ThePlatform, request: Request, stripe_signature: Annotated[str | None, Header()] = None
) -> dict[str, bool]:
    """Receive an event from Stripe. The request needs no API key, because its Stripe signature authenticates it."""
    await asyncio.to_thread(inbox.receive, platform, await request.body(), stripe_signature)
    return {"received": True}
