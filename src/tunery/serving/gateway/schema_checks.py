"""Refuses a JSON schema that would hold up an engine, and measures what the others cost.

A schema's size says little: 6 kB of patterns can take seconds to build into a grammar, and an engine cannot be stopped
meanwhile. So each new schema is first tried by `schema_trial.py`, in a process that can be.
"""

import asyncio
import hashlib
import os
import signal
import subprocess
import sys
import time
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from pydantic_core import from_json, to_json

from tunery.core.errors import ApiError

# Both limits are of processor time, so a busy machine refuses no more than an idle one.
MAX_TRIAL_SECONDS = 0.5
MAX_BUILD_SECONDS = 0.4  # for all of a request's choices, since vLLM builds the grammar anew for each
# After a trial, its tenant's next one waits this many times as long, which leaves most of the time to other tenants.
REST_FACTOR = 3
REMEMBERED_TRIALS = 10_000
_TOO_COSTLY = "it takes too long to prepare. Use fewer properties, alternatives or patterns"
_PROGRAM = Path(__file__).with_name("schema_trial.py")


@dataclass(frozen=True)
class Trial:
    """How long a schema's grammar took to build, and the reason to refuse the schema, if there is one."""

    seconds: float
    error: str | None = None


def schema_error(param: str, reason: str) -> ApiError:
    """Return the error for a schema, given in the parameter `param`, that cannot be enforced."""
    first_line = reason.partition("\n")[0]
    return ApiError(400, f"{param}: the schema cannot be enforced: {first_line:.500}", param)


class SchemaChecker:
    """Runs one gateway's trials, one at a time. Each tenant has at most one running or next in line."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "schema-trials")
        self._process: subprocess.Popen[bytes] | None = None
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._trials: OrderedDict[tuple[str, bytes], Trial] = OrderedDict()  # the least recently used comes first

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._end_process))
        self._thread.shutdown()

    async def check(self, tenant_id: str, schema: dict[str, Any], choices: int, param: str) -> float:
        """Return the seconds that an engine may need to build the grammar for so many choices, or refuse the schema."""
        text = to_json(schema)
        key = (tenant_id, hashlib.sha256(text).digest())
        trial = self._trials.get(key) or await self._try_in_turn(key, text)
        if key in self._trials:
            self._trials.move_to_end(key)
        if trial.error or trial.seconds > MAX_BUILD_SECONDS:
            raise schema_error(param, trial.error or _TOO_COSTLY)
        if trial.seconds * choices > MAX_BUILD_SECONDS:
            most = int(MAX_BUILD_SECONDS / trial.seconds)
            raise schema_error(param, f"it takes too long to prepare for {choices} choices. Lower n to {most}")
        return trial.seconds * choices

    async def _try_in_turn(self, key: tuple[str, bytes], text: bytes) -> Trial:
        """Run a trial in its tenant's turn. The turn lasts until after the trial, even if the caller is cancelled."""
        turn = self._turns.setdefault(key[0], asyncio.Lock())
        await turn.acquire()
        if key in self._trials:
            turn.release()
            return self._trials[key]
        loop = asyncio.get_running_loop()
        running = loop.run_in_executor(self._thread, self._try, text)

        def finish(_: object) -> None:
            took = MAX_TRIAL_SECONDS
            if not running.exception():
                self._trials[key], took = running.result()
                if len(self._trials) > REMEMBERED_TRIALS:
                    self._trials.popitem(last=False)
            loop.call_later(REST_FACTOR * took, turn.release)

        running.add_done_callback(finish)
        trial, _ = await asyncio.shield(running)
        return trial

    def _try(self, text: bytes) -> tuple[Trial, float]:
        """Have the program try a schema, and return the trial and how many seconds it took."""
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

    def _running_process(self) -> subprocess.Popen[bytes]:
        if not self._process or self._process.poll() is not None:
            self._end_process()
            command = [sys.executable, "-P", str(_PROGRAM), str(MAX_TRIAL_SECONDS)]
            # The program reads what tenants write, so it gets none of the server's secrets.
            environment = {name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "LD_"))}
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
            assert self._process.stdout
            self._process.stdout.readline()  # it says when it is ready
        return self._process

    def _end_process(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None
