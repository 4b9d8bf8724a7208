"""Ends an engine that a workload started for its own use."""

from contextlib import suppress

import psutil


def kill_tree(process: psutil.Popen) -> None:
    """Kill the process and all that it started. vLLM's workers would otherwise keep their GPU memory."""
    with suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()
