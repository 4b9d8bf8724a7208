"""Parses a tenant's Python, without running any of it, to find its syntax errors and its strings.

Python's parser holds the interpreter's lock, for most of a second on the longest source. So long sources are parsed by
a child process, which runs this file and needs only the standard library.
"""

import ast
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

MAX_CHARACTERS_IN_PROCESS = 10_000
_NICENESS = 10


class Outline(NamedTuple):
    """What parsing one source found."""

    problem: str = ""  # why it does not parse, worded to follow its name, as in ", line 2: syntax error"
    strings: Sequence[str] = ()  # its distinct string literals, in order
    imports: Sequence[str] = ()  # the modules that its plain `import` statements name


def outlines(sources: Sequence[str]) -> list[Outline]:
    """Return the outline of each source."""
    if sum(map(len, sources)) <= MAX_CHARACTERS_IN_PROCESS:
        return [_outline(source) for source in sources]
    command = [sys.executable, "-I", "-S", "-W", "ignore", __file__]
    child = subprocess.run(command, input=json.dumps(sources).encode(), stdout=subprocess.PIPE, env={}, check=True)
    return [Outline(*fields) for fields in json.loads(child.stdout)]


def _outline(source: str) -> Outline:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError as error:
        where = f", line {error.lineno}" if error.lineno else ""
        text = f": {error.text.strip()[:200]}" if error.text else ""
        return Outline(f"{where}: syntax error ({error.msg}){text}")
    except ValueError as error:  # a null byte, before Python 3.11.4
        return Outline(f": syntax error ({error})")
    except (RecursionError, MemoryError):
        return Outline(": nested too deeply for Python to parse")
    constants = [node for node in nodes if isinstance(node, ast.Constant)]
    constants.sort(key=lambda node: (node.lineno, node.col_offset))
    strings = dict.fromkeys(node.value for node in constants if isinstance(node.value, str))
    imports = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return Outline("", list(strings), sorted(imports))


if __name__ == "__main__":
    os.nice(_NICENESS)
    json.dump([_outline(source) for source in json.load(sys.stdin)], sys.stdout)
