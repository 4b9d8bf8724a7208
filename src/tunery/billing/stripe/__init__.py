"""Collects payment through Stripe."""
