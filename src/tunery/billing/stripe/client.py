"""Creates the client of Stripe's official SDK, and words its errors for users."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import stripe

from tunery.core.errors import ApiError
from tunery.core.settings import Settings

TIMEOUT_SECONDS = 10  # shorter than a reconciler's lease, so that a call ends before another server can take over


def connect(settings: Settings) -> stripe.StripeClient:
    if not settings.stripe_key:
        raise ApiError(400, "This installation collects no payment: TUNERY_STRIPE_KEY is not set.", code="no_stripe")
    return _client(settings.stripe_key.get_secret_value().strip(), settings.stripe_api_url)


@contextmanager
def client_for_route(settings: Settings) -> Iterator[stripe.StripeClient]:
    """Yield a client for use in an API route. A Stripe error becomes a 502 that says the fault is Stripe's."""
    try:
        yield connect(settings)
    except stripe.StripeError as error:
        raise ApiError(502, f"Stripe {describe_error(error)}", code="stripe_error") from None


def describe_error(error: stripe.StripeError) -> str:
    """Describe an error, in words that follow "Stripe" in a sentence."""
    if isinstance(error, stripe.AuthenticationError):  # Stripe's own message quotes part of the key
        return "does not accept TUNERY_STRIPE_KEY."
    if not error.http_status:
        return "could not be reached, or did not answer in time."
    return f"answered {error.http_status}: {error.user_message!s:.500}"


def stripe_name(meter: str) -> str:
    """Return a meter's name in Stripe: its event name, its product's id and its price's lookup key."""
    return f"tunery_{meter}"


@cache
def _client(key: str, url: str | None) -> stripe.StripeClient:
    """Create a client that never retries by itself, since the export has to record every try."""
    http = stripe.HTTPXClient(timeout=TIMEOUT_SECONDS, allow_sync_methods=True)
    return stripe.StripeClient(key, base_addresses={"api": url} if url else {}, max_network_retries=0, http_client=http)
