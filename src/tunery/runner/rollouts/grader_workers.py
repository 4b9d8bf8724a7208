"""Grades a job's groups on as many workers as help.

A worker is a thread with its own copy of each of the job's graders, since a sandbox dies with the thread that started
it. It grades one whole group at a time. The job starts with one worker, and gains more while groups wait for one.
"""

import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from tunery.graders.sandbox.limits import MEMORY_BYTES
from tunery.graders.sandbox.local import LocalSandboxes
from tunery.graders.sandbox.machine import free_memory_bytes, usable_cores
from tunery.graders.sandbox.process import Sandbox
from tunery.graders.scorers import open_scorer
from tunery.graders.types import Answered, CodeKind, Host, Reply, Scorer
from tunery.runner.rollouts.grader_limits import LOOK_SECONDS, Calls, Cores, GradingStoppedError
from tunery.schemas.calls import Call, CallReply
from tunery.schemas.graders import AnyGrader
from tunery.schemas.hyperparameters import MAX_GRADER_WORKERS

log = logging.getLogger(__name__)

MAX_SANDBOXES = 64  # of all the workers together, so that the runner has file descriptors for them
LOW_MEMORY_BYTES = 512 * 1024**2  # with less free memory, a worker that was added gives up its group and ends
LOW_MEMORY_SECONDS = 60.0  # for how long after that no worker is added


class _LowMemoryError(Exception):
    """The runner is about to run out of memory, so this worker must end."""


@dataclass(eq=False)
class TaskGrader:
    """One of a job's graders, with the columns of its task's files."""

    definition: AnyGrader
    columns: set[str] = field(default_factory=set)
    load_output: str = ""  # what it printed as the first worker loaded it, until that has been reported

    def after_load_output(self, reply: Reply) -> Reply:
        """Return the reply, with `load_output` before its own output if it is the first to be reported."""
        output = self.load_output + reply.output
        self.load_output = ""
        return replace(reply, output=output)


@dataclass(order=True)
class _Request:
    """One group to grade. The earliest step goes first, and within a step the earliest request."""

    step: int
    number: int
    grader: TaskGrader = field(compare=False)
    answered: Answered = field(compare=False)
    queued_at: float = field(compare=False, default_factory=time.monotonic)
    replies: Future[list[Reply]] = field(compare=False, default_factory=Future)


class _Worker:
    """A worker's scorers, and the `Sandboxes` and the calls that it gives them."""

    def __init__(self, sandboxes: LocalSandboxes, cores: Cores, calls: Calls) -> None:
        self.step = 0  # that of the group which it is grading
        self.scorers: dict[TaskGrader, Scorer] = {}
        self.sandboxes: list[Sandbox] = []
        self.awaited: list[Sandbox | None] = []  # the sandbox that it is calling, or None for each call to a judge
        self.cores = cores
        self._local = sandboxes
        self._calls = calls

    @contextmanager
    def waiting_for(self, sandbox: Sandbox | None) -> Iterator[None]:
        self.awaited.append(sandbox)
        try:
            yield
        finally:
            self.awaited.remove(sandbox)

    def start(self, kind: CodeKind, bundle: str | None) -> "_SandboxInTurns":
        sandbox = self._local.start(kind, bundle)
        self.sandboxes = [*(each for each in self.sandboxes if each.alive), sandbox]
        return _SandboxInTurns(sandbox, self)

    def call(self, call: Call) -> CallReply:
        with self.waiting_for(None):
            return self._calls.call(call, self.step)


class _SandboxInTurns:
    """A sandbox whose every call waits for a turn at the runner's cores."""

    def __init__(self, sandbox: Sandbox, worker: _Worker) -> None:
        self.alive = True
        self.is_waiting = False
        self.readable = sandbox.readable
        self.text = ""
        self._sandbox = sandbox
        self._worker = worker

    def call(self, request: object, timeout: float) -> Reply:
        try:
            with self._worker.cores.turn(self._sandbox), self._worker.waiting_for(self._sandbox):
                return self._sandbox.call(request, timeout)
        finally:
            self.alive = self._sandbox.alive
            self.text = self._sandbox.text
            self.is_waiting = self._sandbox.is_waiting

    def close(self) -> None:
        self.alive = False
        self._sandbox.close()


class GraderWorkers:
    """A job's grader workers. Creating it loads each grader, and raises InvalidInputError if one cannot load.

    `send` has the control plane make a call for a step. `cores` and `free_memory` are by default the runner's.
    """

    def __init__(
        self,
        graders: Sequence[TaskGrader],
        host: Host,
        send: Callable[[Call, int], CallReply],
        max_workers: int = MAX_GRADER_WORKERS,
        cores: float | None = None,
        free_memory: Callable[[], int] = free_memory_bytes,
    ) -> None:
        assert isinstance(host.sandboxes, LocalSandboxes)
        self.keeps_order = max_workers == 1  # whether the user asked for one process, which gets the rows in order
        self._graders = graders
        self._host = host
        self._sandboxes = host.sandboxes
        self._cores = Cores(cores or usable_cores())
        self._calls = Calls(send)
        self._free_memory = free_memory
        self._max_workers = max_workers
        self._is_short_of_memory = False
        self._no_growth_until = 0.0
        self._changed = threading.Condition()
        self._closed = False
        self._queue: list[_Request] = []  # a heap
        self._numbers = itertools.count()
        self._workers: list[_Worker] = []
        self._threads: list[threading.Thread] = []
        self._start_seconds = 0.0  # how long the latest worker took to start
        self._worked_seconds = 0.0
        try:
            self._start_worker()
        except BaseException:
            self.close()
            raise
        self._start_thread(self._grow, "grader-growth")

    @property
    def count(self) -> int:
        return len(self._workers)

    def grade(self, grader: TaskGrader, answered: Answered, step: int) -> Future[list[Reply]]:
        """Queue one group. Its calls to judges are tagged with `step`."""
        with self._changed:
            if self._closed:
                raise GradingStoppedError
            request = _Request(step, next(self._numbers), grader, answered)
            heapq.heappush(self._queue, request)
            self._changed.notify_all()
        return request.replies

    def pop_least_seconds(self) -> float:
        """Return the least time that the grading since the last call could have taken, had all of it come at once."""
        with self._changed:
            workers = self.count if self._is_short_of_memory else self._max_workers
            seconds = max(self._worked_seconds / workers, self._cores.used_seconds, self._calls.used_seconds)
            self._worked_seconds = self._cores.used_seconds = self._calls.used_seconds = 0
        return seconds

    def close(self) -> None:
        """Give up every group that has no replies yet, and end the workers. No grader or judge is awaited."""
        with self._changed:
            self._closed = True
            queued = self._queue
            self._queue = []
            self._changed.notify_all()
        self._calls.close()
        for request in queued:
            request.replies.set_exception(GradingStoppedError())
        while running := [thread for thread in self._threads if thread.is_alive()]:  # one may be starting another
            running[0].join()

    def _watch(self, is_first: bool, _pid: int) -> None:
        """Raise if a worker's sandbox must be killed. The first worker never gives way, so grading always goes on."""
        if self._closed:
            raise GradingStoppedError
        if not is_first and self._free_memory() < LOW_MEMORY_BYTES:
            raise _LowMemoryError("The runner is low on memory.")

    def _start_thread(self, target: Callable[[], None], name: str) -> None:
        thread = threading.Thread(target=target, name=name, daemon=True)
        self._threads = [*(each for each in self._threads if each.is_alive()), thread]
        thread.start()

    def _start_worker(self) -> None:
        """Start a worker, and wait until it has loaded the graders."""
        began = time.monotonic()
        loaded: Future[None] = Future()
        self._start_thread(lambda: self._work(loaded), "grader-worker")
        loaded.result()
        self._start_seconds = time.monotonic() - began

    def _work(self, loaded: Future[None]) -> None:
        is_first = not self._workers
        worker = _Worker(self._sandboxes.watched(partial(self._watch, is_first)), self._cores, self._calls)
        with ExitStack() as stack:
            try:
                for grader in self._graders:
                    host = replace(self._host, sandboxes=worker, call=worker.call, columns=grader.columns)
                    worker.scorers[grader] = stack.enter_context(open_scorer(grader.definition, host))
                    output = worker.scorers[grader].pop_load_output()
                    if is_first:
                        grader.load_output = output
            except Exception as error:
                loaded.set_exception(error)
                return
            self._workers.append(worker)
            loaded.set_result(None)
            while request := self._next_request():
                try:
                    self._answer(worker, request)
                except _LowMemoryError:
                    self._retire(worker, request)
                    return

    def _retire(self, worker: _Worker, request: _Request) -> None:
        """Remove a worker, and leave the group that it was grading to the others."""
        with self._changed:
            self._workers.remove(worker)
            self._is_short_of_memory = True
            self._no_growth_until = time.monotonic() + LOW_MEMORY_SECONDS
            if not self._closed:
                heapq.heappush(self._queue, request)
                self._changed.notify_all()
                return
        request.replies.set_exception(GradingStoppedError())

    def _next_request(self) -> _Request | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            return None if self._closed else heapq.heappop(self._queue)

    def _answer(self, worker: _Worker, request: _Request) -> None:
        began = time.monotonic()
        worker.step = request.step
        try:
            (replies,) = worker.scorers[request.grader].replies([request.answered])
        except _LowMemoryError:
            raise
        except Exception as error:
            request.replies.set_exception(error)
            return
        with self._changed:
            self._worked_seconds += time.monotonic() - began
        request.replies.set_result(replies)

    def _grow(self) -> None:
        """Start workers one at a time, whenever another would help."""
        if sandboxes := len(self._workers[0].sandboxes):
            self._max_workers = max(1, min(self._max_workers, MAX_SANDBOXES // sandboxes))
        while True:
            with self._changed:
                self._changed.wait_for(lambda: (self._queue and self.count < self._max_workers) or self._closed)
                if self._closed:
                    return
                queued_seconds = time.monotonic() - min(request.queued_at for request in self._queue)
            has_waited = queued_seconds >= max(self._start_seconds, LOOK_SECONDS)
            # The queue is read again last, since a worker that is now busy may have just emptied it.
            if not (has_waited and self._another_would_help() and self._queue):
                time.sleep(LOOK_SECONDS)
                continue
            try:
                self._start_worker()
            except Exception as error:
                if not self._closed:
                    log.warning("Grading goes on with %d worker(s), as no more would start: %s", self.count, error)
                self._max_workers = self.count

    def _another_would_help(self) -> bool:
        if time.monotonic() < self._no_growth_until:
            return False
        awaited = [list(worker.awaited) for worker in self._workers]
        # A worker that awaits nothing is idle, needs a core, or runs Python here, which more threads do not speed up.
        if not all(awaited) or not self._calls.has_room:
            return False
        if not self._cores.has_room(1, beside=filter(None, itertools.chain(*awaited))):
            return False
        size = max(sum(sandbox.memory_bytes for sandbox in worker.sandboxes) for worker in self._workers)
        # There must still be room for one answer to take all the memory that a sandbox is allowed.
        self._is_short_of_memory = size > 0 and self._free_memory() < size + MEMORY_BYTES
        return not self._is_short_of_memory
