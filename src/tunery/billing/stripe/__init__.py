"""Collects payment through Stripe. Nothing else in billing depends on it."""
