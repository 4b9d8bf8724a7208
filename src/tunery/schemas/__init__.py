"""The pydantic models for all that goes over the wire, shared by the SDK, the server and the workloads.

Start at `base.py`, which defines `Input` (what a caller sends) and `Output` (what the server sends). The docstrings of
these models and the descriptions of their fields are the API reference. A field whose name has `micros` in it counts
millionths of a dollar.
"""
