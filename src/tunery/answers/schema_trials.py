"""Finds out whether a JSON schema can be enforced, and what it costs. The gateway and a job's admission both ask.

A schema's size says little: 6 kB of patterns can take seconds to build into a grammar, and llguidance cannot be stopped
meanwhile. So a schema is first tried by `schema_trial_program.py`, in a process that can be.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic_core import from_json, to_json

from tunery.schemas.base import InvalidInputError
from tunery.schemas.tasks import Task

# Both limits are of processor time, so a busy machine refuses no more than an idle one.
MAX_TRIAL_SECONDS = 0.5
MAX_BUILD_SECONDS = 0.4
_TOO_COSTLY = "it takes too long to prepare. Use fewer properties, alternatives or patterns"
_PROGRAM = Path(__file__).with_name("schema_trial_program.py")


@dataclass(frozen=True)
class Trial:
    """How long a schema's grammar took to build, and the error that the trial met, if any."""

    seconds: float
    error: str | None = None

    @property
    def refusal(self) -> str | None:
        """The reason to refuse the schema, if there is one."""
        return self.error or (_TOO_COSTLY if self.seconds > MAX_BUILD_SECONDS else None)


def cannot_enforce(param: str, reason: str) -> str:
    """Return the message for a schema, given in the parameter `param`, that cannot be enforced."""
    first_line = reason.partition("\n")[0]
    return f"{param}: the schema cannot be enforced: {first_line:.500}"


class TrialProcess:
    """The process that tries schemas, one at a time. It starts with the first, and again if a schema has ended it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def try_schema(self, text: bytes) -> tuple[Trial, float]:
        """Try a schema, given as one line of JSON. Return the trial and how many seconds it took."""
        process = self._running_process()
        assert process.stdin and process.stdout
        began = time.monotonic()
        with suppress(BrokenPipeError):
            process.stdin.write(text + b"\n")
            process.stdin.flush()
        if line := process.stdout.readline():
            return Trial(**from_json(line)), time.monotonic() - began
        # A schema that overflows llguidance's stack would have done the same to an engine.
        if -process.wait() not in (signal.SIGPROF, signal.SIGSEGV, signal.SIGABRT):
            raise RuntimeError(f"{_PROGRAM.name} ended with status {process.returncode}")
        return Trial(MAX_TRIAL_SECONDS, _TOO_COSTLY), time.monotonic() - began

    def require_enforceable(self, task: Task) -> None:
        """Refuse a task's schema if the gateway would, since the model could then never be served as it was trained."""
        if not task.response_format:
            return
        trial, _ = self.try_schema(to_json(task.response_format.enforced_schema))
        if trial.refusal:
            param = task.param("response_format")
            raise InvalidInputError(cannot_enforce(param, trial.refusal), param)

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def _running_process(self) -> subprocess.Popen[bytes]:
        if not self._process or self._process.poll() is not None:
            self.close()
            command = [sys.executable, "-P", str(_PROGRAM), str(MAX_TRIAL_SECONDS)]
            # The program reads what tenants write, so it gets none of the server's secrets.
            environment = {name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "LD_"))}
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
            assert self._process.stdout
            self._process.stdout.readline()  # it says when it is ready
        return self._process
