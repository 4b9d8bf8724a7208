"""Adapters, engine pools and the gateway in front of them."""
