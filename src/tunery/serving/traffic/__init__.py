"""Stored traffic: the chat completions that a tenant has chosen to keep, and its feedback on them.

The gateway stores completions through `recording.py`. `service.py` has what a tenant can do with them.
"""
