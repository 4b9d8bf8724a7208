"""The client for commands that need the admin key."""

import os

from tunery.sdk.client import Tunery
from tunery.sdk.errors import TuneryError


def operator() -> Tunery:
    """Return a client that uses TUNERY_ADMIN_KEY, or TUNERY_API_KEY if that is not set."""
    if not (key := os.environ.get("TUNERY_ADMIN_KEY") or os.environ.get("TUNERY_API_KEY")):
        raise TuneryError("Set TUNERY_ADMIN_KEY to the admin key, which the server printed when it first started.")
    return Tunery(api_key=key)
