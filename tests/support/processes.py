"""Looks at processes that may end at any moment. psutil raises an error for one that does."""

from contextlib import suppress

import psutil

GRADER_WORKER = "tunery.graders.worker"


def children_running(word):
    """Return this process's live children that have `word` as a word of their command line."""
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if word in child.cmdline():
                found.append(child)
    return found


def has_ended(pid):
    """Return whether a process has ended, whether or not its parent has reaped it."""
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True
