"""What all workloads have in common.

A workload is a process or pod that the server starts for an owner: a job, a deployment, an evaluation or a pool.
Start with `kinds.py`, which says what a feature must define to have one. `supervision.py` launches, watches and stops
them. Each run of a workload is recorded as an attempt (`core/attempts.py`).
"""
