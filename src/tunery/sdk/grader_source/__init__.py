"""Turns a grader, as a user gives it (functions, a script, a folder, a saved name), into source that the server runs.

Start with `wire.py`, which chooses among the other modules. `sending.py` uploads the files that a grader needs.
"""

from tunery.sdk.grader_source.wire import GraderLike, RewardFunctions, wire_grader

__all__ = ["GraderLike", "RewardFunctions", "wire_grader"]
