"""Runs the SDK's operations over HTTP, for the sync client and the async client alike.

Start with `plans.py`, which explains how an operation is written once for both clients.
"""

from tunery.sdk.transport.async_transport import AsyncTransport
from tunery.sdk.transport.http import client_options
from tunery.sdk.transport.sync_transport import Transport

__all__ = ["AsyncTransport", "Transport", "client_options"]
