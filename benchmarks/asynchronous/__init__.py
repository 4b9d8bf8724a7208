"""Measures asynchronous rollouts. `__main__` says how to run it."""
