"""The pydantic models for all that goes over the wire, shared by the SDK, the server and the workloads.

Start at `base.py`, which defines `Input` (what a caller sends) and `Output` (what the server sends). The docstrings of
these models and the descriptions of their fields are the API reference. A field whose name has `micros` in it counts
millionths of a dollar.

A workload is a process or pod that the server starts, such as a job's runner or an inference engine. On a cluster, a
placement is the operator's named choice of nodes, GPUs and image for a workload's pod.
"""
