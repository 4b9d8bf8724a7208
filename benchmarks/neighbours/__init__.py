"""Measures how much one tenant's load slows another tenant down. `__main__.py` says how to run it."""
