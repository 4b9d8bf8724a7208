"""Matches layers against the keys of PEFT's `rank_pattern` and `alpha_pattern`.

The keys are a tenant's regular expressions. Python cannot interrupt one, and holds the interpreter's lock while it
runs, so they are matched in a child process that has limits on its time and memory.
"""

import json
import os
import re
import resource
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")

MAX_CPU_SECONDS = 10
MAX_MEMORY_BYTES = 256 * 2**20


class PatternError(ValueError):
    """The keys cannot be matched. The message says why."""


def first_matches(pattern: Mapping[str, T], layers: Sequence[Sequence[str]], default: T) -> list[T]:
    """Return for each layer the value of the first key that matches it. Its spellings are tried in order."""
    if not pattern:
        return [default] * len(layers)
    request = json.dumps({"keys": list(pattern), "layers": layers})
    command = [sys.executable, "-I", "-S", "-W", "ignore", __file__, str(MAX_CPU_SECONDS)]
    child = subprocess.run(command, input=request, capture_output=True, encoding="utf-8", errors="replace")
    if child.returncode:
        too_slow = "Its keys take too long to match. Name the layers with simpler regular expressions."
        raise PatternError(child.stdout or too_slow)
    return [default if key is None else pattern[key] for key in json.loads(child.stdout)]


def _matching_keys(keys: list[str], layers: list[list[str]]) -> list[str | None]:
    expressions = {}
    for key in keys:
        try:
            expressions[key] = re.compile(rf"(.*\.)?({key})$")  # PEFT's rule: a key matches the end of a name
        except (re.error, OverflowError, RecursionError) as error:
            print(f"Its key {key!a:.100} is not a regular expression: {getattr(error, 'msg', error)!a:.100}.", end="")
            sys.exit(1)
    return [
        next((key for name in names for key, expression in expressions.items() if expression.match(name)), None)
        for names in layers
    ]


if __name__ == "__main__":
    os.nice(10)
    resource.setrlimit(resource.RLIMIT_CPU, (int(sys.argv[1]), int(sys.argv[1])))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    json.dump(_matching_keys(**json.load(sys.stdin)), sys.stdout)
