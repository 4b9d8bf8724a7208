import psutil
import pytest

from tunery.graders.python import PythonScorer
from tunery.graders.sandbox.local import LocalSandboxes
from tunery.schemas.graders import PythonGrader

PRELUDE = "import ctypes, fcntl, mmap, os, resource, signal, socket, subprocess, sys, threading, time\n"


@pytest.fixture
def attack(tmp_path):
    """Run a body as the grader. Afterwards the same grader must still score, and must leave nothing."""
    parent = tmp_path / "work"
    parent.mkdir()

    def run(body, timeout=60, **item):
        lines = "".join(f"    {line}\n" for line in body.splitlines())
        source = f"{PRELUDE}def grade(sample, item):\n    if not item: return 0.5\n{lines}    return 1"
        earlier_children = set(psutil.Process().children())
        with PythonScorer(PythonGrader(type="python", source=source), timeout, LocalSandboxes(parent)) as grader:
            reply = grader.grade("", {"attack": True, **item})
            assert grader.grade("", {}).value == 0.5
        assert not list(parent.iterdir())
        assert set(psutil.Process().children()) <= earlier_children  # a zombie counts too
        return reply

    return run
