"""Stored traffic: the chat completions that a tenant keeps, and the feedback on them."""
