"""Makes what a Stripe account needs. Each meter counts money, so no new model or price needs more."""

from decimal import Decimal

import stripe

from tunery.billing.stripe.client import asking, name_of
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
    """Whatever is there already is kept, so it is safe to repeat."""
    found = []
    with asking(settings) as client:
        for meter, title in TITLES.items():
            found.append(made := _meter(client, name_of(meter), title))
            found += [_product(client, name_of(meter), title), _price(client, name_of(meter), made.id)]
        found.append(_portal(client))
    return Page.of(found)


def meter_ids(client: stripe.StripeClient) -> dict[str, str]:
    known = _meters(client)
    if any(name_of(meter) not in known for meter in TITLES):
        raise ApiError(409, _NOT_SET_UP, code="stripe_not_set_up")
    return {meter: known[name_of(meter)].id for meter in TITLES}


def price_ids(client: stripe.StripeClient) -> list[str]:
    prices = client.v1.prices.list({"lookup_keys": [name_of(meter) for meter in TITLES], "active": True}).data
    if len(prices) < len(TITLES):
        raise ApiError(409, _NOT_SET_UP, code="stripe_not_set_up")
    return sorted(price.id for price in prices)


def portal_id(client: stripe.StripeClient) -> str | None:
    listed = client.v1.billing_portal.configurations.list({"active": True, "limit": 100}).auto_paging_iter()
    return next((each.id for each in listed if each.metadata and "tunery" in each.metadata), None)


def _meters(client: stripe.StripeClient) -> dict[str, stripe.billing.Meter]:
    listed = client.v1.billing.meters.list({"limit": 100}).auto_paging_iter()
    return {each.event_name: each for each in sorted(listed, key=lambda each: each.status == "active")}


def _meter(client: stripe.StripeClient, name: str, title: str) -> StripeObject:
    meter = earlier = _meters(client).get(name)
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
    return StripeObject(id=meter.id, kind="meter", name=name, created=not earlier)


def _product(client: stripe.StripeClient, name: str, title: str) -> StripeObject:
    if not (earlier := client.v1.products.list({"ids": [name]}).data):
        client.v1.products.create({"id": name, "name": title, "unit_label": "micro-dollar"})
    elif not earlier[0].active:
        client.v1.products.update(name, {"active": True})
    return StripeObject(id=name, kind="product", name=title, created=not earlier)


def _price(client: stripe.StripeClient, name: str, meter_id: str) -> StripeObject:
    if earlier := client.v1.prices.list({"lookup_keys": [name], "active": True}).data:
        price = earlier[0]
        if (price.currency, price.unit_amount_decimal, price.recurring and price.recurring.meter) != (
            "usd",
            CENTS_PER_MICRO,
            meter_id,
        ):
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
    return StripeObject(id=price.id, kind="price", name=name, created=not earlier)


def _portal(client: stripe.StripeClient) -> StripeObject:
    """A cancellation waits for the month's end, so that a last invoice has all of its usage."""
    own_id = earlier = portal_id(client)
    if not own_id:
        own_id = client.v1.billing_portal.configurations.create(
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
    return StripeObject(id=own_id, kind="portal", name="Billing portal", created=not earlier)
