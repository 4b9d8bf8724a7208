"""Makes a grader of a Python file by the SDK's own rules, for a client that has no SDK, such as the console.

None of the file is run. It is parsed in a child process, because a long file would hold the interpreter's lock that all
requests share, and could not be stopped.
"""

import json
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tunery.core import slow_work
from tunery.graders.source_outlines import outlines
from tunery.schemas.base import InvalidInputError
from tunery.schemas.saved import Script

_READER = "tunery.grading.saved.script_reader"


def read_script(source: str, folder: Path) -> Script:
    """Return the part of a file that grades, and its reward functions if it has any. `folder` takes temporary files."""
    source = source.removeprefix("\ufeff")
    if problem := outlines([source])[0].problem:
        raise InvalidInputError(f"grader.py{problem}", "source")
    work = slow_work.current()
    command = [sys.executable, "-I", "-W", "ignore", "-m", _READER]
    with tempfile.TemporaryFile("w+", dir=folder) as given, tempfile.TemporaryFile("w+", dir=folder) as printed:
        json.dump(source, given)
        given.seek(0)
        with subprocess.Popen(command, stdin=given, stdout=printed, env={}) as reader:
            try:
                while reader.poll() is None:
                    work.watch(reader.pid)
                    with suppress(subprocess.TimeoutExpired):
                        reader.wait(slow_work.POLL_SECONDS)
            finally:
                reader.kill()
        if reader.returncode in (-signal.SIGXCPU, -signal.SIGKILL):  # it ran out of its time
            raise InvalidInputError("grader.py takes too long to read. Keep only its reward functions in it.", "source")
        if reader.returncode:
            raise subprocess.CalledProcessError(reader.returncode, command)
        printed.seek(0)
        fields = json.load(printed)
    if "problem" in fields:
        raise InvalidInputError(fields["problem"], "source")
    return Script(**fields)
