"""Runs workloads: the processes that train, merge, serve or evaluate models.

`types` has the interface. `local` implements it with processes on this machine, and `kubernetes` with pods.
"""
