"""Creates the meters, products, prices and billing portal that Tunery needs in the operator's Stripe account.

Each Stripe meter counts micro-dollars, so a new model or price needs no change in Stripe.
"""

from decimal import Decimal

import stripe

from tunery.billing.stripe.client import client_for_route, stripe_name
from tunery.core.errors import ApiError
from tunery.core.settings import Settings
from tunery.schemas.base import Page
from tunery.schemas.billing import StripeObject

CENTS_PER_MICRO = Decimal("0.0001")
TITLES = {
    "input_tokens": "Input tokens",
    "output_tokens": "Output tokens",
    "training_seconds": "Training",
    "dedicated_seconds": "Dedicated replicas",
    "storage_mb_hours": "Storage",
}
_NOT_SET_UP = "Stripe is not set up. The operator must run: tunery billing setup"


def set_up(settings: Settings) -> Page[StripeObject]:
    """Create whatever is missing, and list all the objects. Existing objects are kept, so this is safe to repeat."""
    objects = []
    with client_for_route(settings) as client:
        for meter, title in TITLES.items():
            name = stripe_name(meter)
            stripe_meter = _ensure_meter(client, name, title)
            objects += [
                stripe_meter,
                _ensure_product(client, name, title),
                _ensure_price(client, name, stripe_meter.id),
            ]
        objects.append(_ensure_portal(client))
    return Page.of(objects)


def meter_ids(client: stripe.StripeClient) -> dict[str, str]:
    """Return Stripe's id for each of Tunery's meters."""
    meters = _meters(client)
    if any(stripe_name(meter) not in meters for meter in TITLES):
        raise ApiError(409, _NOT_SET_UP, code="stripe_not_set_up")
    return {meter: meters[stripe_name(meter)].id for meter in TITLES}


def price_ids(client: stripe.StripeClient) -> list[str]:
    prices = client.v1.prices.list({"lookup_keys": [stripe_name(meter) for meter in TITLES], "active": True}).data
    if len(prices) < len(TITLES):
        raise ApiError(409, _NOT_SET_UP, code="stripe_not_set_up")
    return sorted(price.id for price in prices)


def portal_id(client: stripe.StripeClient) -> str | None:
    """Return the id of Tunery's billing portal configuration, if it exists."""
    portals = client.v1.billing_portal.configurations.list({"active": True, "limit": 100}).auto_paging_iter()
    return next((portal.id for portal in portals if portal.metadata and "tunery" in portal.metadata), None)


def _meters(client: stripe.StripeClient) -> dict[str, stripe.billing.Meter]:
    """Return Stripe's meters by event name. Where two share a name, the active one wins."""
    meters = client.v1.billing.meters.list({"limit": 100}).auto_paging_iter()
    return {meter.event_name: meter for meter in sorted(meters, key=lambda meter: meter.status == "active")}


def _ensure_meter(client: stripe.StripeClient, name: str, title: str) -> StripeObject:
    meter = existing = _meters(client).get(name)
    if not meter:
        meter = client.v1.billing.meters.create(
            {
                "display_name": f"{title}, in micro-dollars",
                "event_name": name,
                "default_aggregation": {"formula": "sum"},
                "customer_mapping": {"type": "by_id", "event_payload_key": "stripe_customer_id"},
                "value_settings": {"event_payload_key": "value"},
            }
        )
    elif meter.default_aggregation.formula != "sum" or meter.event_time_window:
        raise ApiError(409, f"Stripe's meter {meter.id} has the event name {name}, but does not add up raw events.")
    elif meter.status != "active":
        client.v1.billing.meters.reactivate(meter.id)
    return StripeObject(id=meter.id, kind="meter", name=name, created=not existing)


def _ensure_product(client: stripe.StripeClient, name: str, title: str) -> StripeObject:
    existing = client.v1.products.list({"ids": [name]}).data
    if not existing:
        client.v1.products.create({"id": name, "name": title, "unit_label": "micro-dollar"})
    elif not existing[0].active:
        client.v1.products.update(name, {"active": True})
    return StripeObject(id=name, kind="product", name=title, created=not existing)


def _ensure_price(client: stripe.StripeClient, name: str, meter_id: str) -> StripeObject:
    if existing := client.v1.prices.list({"lookup_keys": [name], "active": True}).data:
        price = existing[0]
        terms = (price.currency, price.unit_amount_decimal, price.recurring and price.recurring.meter)
        if terms != ("usd", CENTS_PER_MICRO, meter_id):
            raise ApiError(
                409, f"Stripe's price {price.id} has the lookup key {name}, but is not Tunery's. Archive it."
            )
    else:
        price = client.v1.prices.create(
            {
                "product": name,
                "lookup_key": name,
                "transfer_lookup_key": True,
                "currency": "usd",
                "unit_amount_decimal": CENTS_PER_MICRO,
                "recurring": {"interval": "month", "usage_type": "metered", "meter": meter_id},
            }
        )
    return StripeObject(id=price.id, kind="price", name=name, created=not existing)


def _ensure_portal(client: stripe.StripeClient) -> StripeObject:
    """Configure the portal so that a cancellation waits for the month's end, and the last invoice has all its usage."""
    config_id = existing = portal_id(client)
    if not config_id:
        config_id = client.v1.billing_portal.configurations.create(
            {
                "metadata": {"tunery": "portal"},
                "features": {
                    "invoice_history": {"enabled": True},
                    "payment_method_update": {"enabled": True},
                    "customer_update": {"enabled": True, "allowed_updates": ["address", "email", "name", "tax_id"]},
                    "subscription_cancel": {"enabled": True, "mode": "at_period_end"},
                },
            }
        ).id
    return StripeObject(id=config_id, kind="portal", name="Billing portal", created=not existing)
