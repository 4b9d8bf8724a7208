"""Runs a command in a forked process, so that it starts quickly with the modules that its parent has imported."""

import asyncio
import multiprocessing
import os
import runpy
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from setproctitle import setproctitle

KEPT_LINES = 1000  # vLLM prints a long traceback from each of its processes
MAX_LINE_BYTES = 4096


def run_module(module: str, arguments: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Do what `python -m module arguments` would, in this process, and end the process with its status."""
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = [module, *arguments]
    sys.modules.pop(module, None)  # the module must run afresh, as __main__
    status = 0
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


class ReservedProcess:
    """A child process that is forked now and given its command later.

    Forking is safe only while a process has one thread, and an agent learns its engine's command after that.
    """

    def __init__(self) -> None:
        context = multiprocessing.get_context("fork")
        receiver, self._sender = context.Pipe(duplex=False)
        output, child_output = os.pipe()
        self.process = context.Process(target=self._await_command, args=[receiver, output, child_output], daemon=True)
        self.process.start()
        receiver.close()
        os.close(child_output)
        self._last_lines: deque[str] = deque(maxlen=KEPT_LINES)
        self._relay = threading.Thread(target=self._relay_output, args=[output], daemon=True)
        self._relay.start()

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """Start the command, with these variables added to the parent's."""
        self._sender.send((list(command), {**os.environ, **environment}))
        self._sender.close()

    async def wait(self, seconds: float) -> None:
        """Wait until the command has ended, or for `seconds` at most.

        This polls, because `Process.join` ignores its timeout once the child has called exec.
        """
        deadline = time.monotonic() + seconds
        while self.process.exitcode is None and time.monotonic() < deadline:  # noqa: ASYNC110 - no event to wait on
            await asyncio.sleep(0.1)

    def last_output(self) -> list[str]:
        """Return the last lines that the command printed, once it has ended."""
        self._relay.join(1)  # the pipe stays open if the command has left a child behind
        return list(self._last_lines.copy())

    def _relay_output(self, output: int) -> None:
        """Copy the command's output to this process's log, and keep the end of it."""
        with os.fdopen(output, "rb") as pipe:
            while line := pipe.readline(MAX_LINE_BYTES):
                self._last_lines.append(line.decode(errors="replace"))
                with suppress(OSError):  # a full disk must not stop the command
                    os.write(2, line)

    def _await_command(self, receiver: Connection, output: int, child_output: int) -> None:
        self._sender.close()
        os.dup2(child_output, 1)
        os.dup2(child_output, 2)
        os.close(child_output)
        os.close(output)
        try:
            command, environment = receiver.recv()
        except EOFError:  # the parent ended first
            return
        # Running in this process saves time only for a Python module, and only if torch is already imported.
        if command[:2] != [sys.executable, "-m"] or "torch" not in sys.modules:
            os.execvpe(command[0], command, environment)
        setproctitle(" ".join(command))
        run_module(command[2], command[3:], environment)
