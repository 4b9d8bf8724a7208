"""A Python environment, whose episodes are spread over sandboxed worker processes.

A worker holds the state of several episodes, and answers one request at a time. When a worker is killed, each of its
episodes is restored by replaying its earlier requests. In the same way, an episode that is held up by another's slow
call moves to a free worker.
"""

import contextvars
import resource
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field

import psutil

from tunery.environments.types import Environment, Request, Response
from tunery.graders.python import LOAD_SECONDS
from tunery.graders.sandbox.limits import MEMORY_BYTES
from tunery.graders.sandbox.machine import free_memory_bytes, usable_cores
from tunery.graders.types import AnySandbox, Host
from tunery.schemas.environments import PythonEnvironment

EPISODES_IN_A_WORKER = 24  # so that each episode can have two files open within the sandbox's limit
MAX_WORKERS = 64
SLOW_SECONDS = 0.1  # a worker that has been on one request for this long is holding up those behind it
LOOK_SECONDS = 0.02  # between looks at the busy workers, while requests are queued
NO_ROOM_SECONDS = 1.0  # between looks at the machine, while it has no room for another worker


@dataclass(eq=False)
class _Worker:
    sandbox: AnySandbox | None = None  # it is replaced if it is killed
    episodes: int = 0
    is_busy: bool = False  # whether a request has been given the worker
    asked_at: float | None = None  # when it was sent the request that it is on
    left_behind: list[str] = field(default_factory=list)  # the ids of episodes whose state here is to be dropped

    @property
    def is_computing(self) -> bool:
        return self.is_busy and not (self.asked_at and self.sandbox and self.sandbox.is_waiting)

    @property
    def is_slow(self) -> bool:
        asked_at = self.asked_at
        return asked_at is not None and time.monotonic() - asked_at > SLOW_SECONDS

    @property
    def is_alive(self) -> bool:
        return bool(self.sandbox and self.sandbox.alive)


@dataclass
class _Episode:
    worker: _Worker | None = None
    sandbox: AnySandbox | None = None  # the process that has run `history`
    history: list[tuple[Request, Response]] = field(default_factory=list)  # the requests that succeeded


@dataclass(eq=False)
class _Ticket:
    """A request's place in the queue. Once `granted` is set, the request has `worker` to itself."""

    episode: _Episode
    queued_at: float = field(default_factory=time.monotonic)
    granted: threading.Event = field(default_factory=threading.Event)
    worker: _Worker | None = None


class SandboxedEnvironment(Environment):
    """Runs each request on the caller's thread, once its episode's worker is free.

    No more workers compute at once than there are cores, since waiting for a core would count as a call's own time.
    """

    def __init__(self, definition: PythonEnvironment, host: Host) -> None:
        super().__init__(definition)
        self._definition = definition
        self._host = host
        self._cores = max(1, int(usable_cores()))
        self._starter = ThreadPoolExecutor(1)  # a sandbox dies with the thread that started it
        self._lock = threading.Lock()  # it guards all that follows
        self._workers = [_Worker()]
        self._episodes: dict[str, _Episode] = {}
        self._queue: list[_Ticket] = []
        self._is_watched = False
        self._replays_alike = True  # false once a replay has given other results than the episode had
        self._no_room_until = 0.0
        self._closed = False

    def describe(self) -> Response:
        return self._start(self._workers[0])

    def send(self, request: Request, seconds: float) -> Response:
        episode_id = request["episode"]
        with self._lock:
            episode = self._episodes.setdefault(episode_id, _Episode())
        try:
            while True:
                worker = self._acquire(episode)
                try:
                    if worker is episode.worker or self._move(episode_id, episode, worker):
                        return self._run(episode, worker, request, seconds)
                finally:
                    self._release(worker)
        finally:
            if request["action"] == "finish":
                self._forget(episode_id)

    def close(self) -> None:
        """End the workers. A request that is running fails, and its own thread then closes its worker."""
        with self._lock:
            self._closed = True
            for ticket in self._queue:
                ticket.granted.set()
            self._queue.clear()
            idle = [worker.sandbox for worker in self._workers if worker.sandbox and not worker.is_busy]
        for sandbox in idle:
            sandbox.close()
        self._starter.shutdown(cancel_futures=True)

    def _acquire(self, episode: _Episode) -> _Worker:
        """Wait for the episode's worker, or for another that the episode should move to."""
        ticket = _Ticket(episode)
        with self._lock:
            if self._closed:
                raise CancelledError
            self._queue.append(ticket)
            self._dispatch()
            if self._queue and not self._is_watched:
                self._is_watched = True
                threading.Thread(target=self._watch, name="environment workers", daemon=True).start()
        ticket.granted.wait()
        if not ticket.worker:
            raise CancelledError
        return ticket.worker

    def _release(self, worker: _Worker) -> None:
        with self._lock:
            worker.is_busy = False
            self._dispatch()
            if self._closed and worker.sandbox:
                worker.sandbox.close()

    def _forget(self, episode_id: str) -> None:
        with self._lock:
            if worker := self._episodes.pop(episode_id).worker:
                worker.episodes -= 1
            self._dispatch()

    def _watch(self) -> None:
        """For as long as requests are queued, look again for workers that have turned slow or have left a core free."""
        while True:
            time.sleep(LOOK_SECONDS)
            with self._lock:
                self._dispatch()
                if not self._queue:
                    self._is_watched = False
                    return

    def _dispatch(self) -> None:
        """Give free workers to the queued requests, oldest first, while there are free cores."""
        free_cores = self._cores - sum(worker.is_computing for worker in self._workers)
        free = [worker for worker in self._workers if not worker.is_busy]
        for ticket in list(self._queue):
            if free_cores <= 0:
                return
            if worker := self._choose(ticket, free):
                if not ticket.episode.worker:
                    ticket.episode.worker = worker
                    worker.episodes += 1
                worker.is_busy = True
                free.remove(worker)
                free_cores -= 1
                self._queue.remove(ticket)
                ticket.worker = worker
                ticket.granted.set()

    def _choose(self, ticket: _Ticket, free: list[_Worker]) -> _Worker | None:
        """Return the worker that a request can have now, if any. Add one to `free` if another would help."""
        own = ticket.episode.worker
        if own and not own.is_busy:
            return own
        if own and not own.is_slow:
            return None
        if own:
            needs_more = all(worker.episodes for worker in free) and self._may_add_worker()
        else:
            with_room = [worker for worker in self._workers if worker.episodes < EPISODES_IN_A_WORKER]
            needs_more = not with_room or (all(worker.is_slow for worker in with_room) and self._may_add_worker())
        if needs_more:
            self._workers.append(_Worker())
            free.append(self._workers[-1])
        # An episode moves once it has waited for as long as a replay takes, so the move at most doubles its delay.
        replay_seconds = sum(response.seconds for _, response in ticket.episode.history)
        if own and not (self._replays_alike and time.monotonic() - ticket.queued_at > replay_seconds):
            return None
        with_room = [worker for worker in free if worker.episodes < EPISODES_IN_A_WORKER]
        return min(with_room, key=lambda worker: worker.episodes, default=None)

    def _may_add_worker(self) -> bool:
        """Say whether a worker may be added for speed. Each must have started first, so that its memory is counted."""
        has_started = all(worker.sandbox for worker in self._workers)
        if not (self.adds_workers and has_started) or len(self._workers) >= MAX_WORKERS:
            return False
        now = time.monotonic()
        if now >= self._no_room_until and not _machine_has_room():
            self._no_room_until = now + NO_ROOM_SECONDS
        return now >= self._no_room_until

    def _move(self, episode_id: str, episode: _Episode, worker: _Worker) -> bool:
        """Replay the episode on another worker. Return False, and leave it where it was, if any result differs."""
        is_alike = not self._prepare(worker).error and all(
            self._replay(worker, request).text == response.text and worker.is_alive
            for request, response in episode.history
        )
        with self._lock:
            assert episode.worker
            (episode.worker if is_alike else worker).left_behind.append(episode_id)
            if is_alike:
                episode.worker.episodes -= 1
                worker.episodes += 1
                episode.worker = worker
                episode.sandbox = worker.sandbox
            else:
                self._replays_alike = False
        return is_alike

    def _run(self, episode: _Episode, worker: _Worker, request: Request, seconds: float) -> Response:
        """Send a request to the episode's worker, after replaying the episode's history if the process is new."""
        restored = self._prepare(worker)
        if episode.sandbox is not worker.sandbox:
            episode.sandbox = worker.sandbox
            for earlier, _ in episode.history:
                if not restored.error:
                    restored = self._replay(worker, earlier)
        if restored.error:
            return Response(error=restored.error, cause="outage")
        response = self._ask(worker, request, seconds)
        if not response.error:
            episode.history.append((request, response))
        return response

    def _prepare(self, worker: _Worker) -> Response:
        """Drop the state that episodes have left in the worker, and start it if it is not running."""
        while worker.left_behind:
            episode_id = worker.left_behind.pop()
            if worker.is_alive:
                self._ask(worker, {"action": "finish", "episode": episode_id}, LOAD_SECONDS)
        return Response() if worker.is_alive else self._start(worker)

    def _start(self, worker: _Worker) -> Response:
        """Start a process for the worker and load the source into it. The response describes the environment."""
        start = self._host.sandboxes.start
        context = contextvars.copy_context()
        sandbox = self._starter.submit(context.run, start, "environment", self._definition.bundle).result()
        reply = sandbox.call({"source": self._definition.code, "folder": sandbox.readable}, LOAD_SECONDS)
        worker.sandbox = sandbox
        if reply.error:
            sandbox.close()
        return Response(sandbox.text, reply.error)

    def _replay(self, worker: _Worker, request: Request) -> Response:
        return self._ask(worker, request, self.limits.max_seconds + LOAD_SECONDS)

    def _ask(self, worker: _Worker, request: Request, seconds: float) -> Response:
        assert worker.sandbox
        started = time.monotonic()
        worker.asked_at = started
        try:
            reply = worker.sandbox.call(request, seconds)
        finally:
            worker.asked_at = None
        elapsed = time.monotonic() - started
        text = "" if reply.error else worker.sandbox.text
        return Response(text, reply.error, "timeout" if reply.timed_out else "code", reply.output, elapsed)


def _machine_has_room() -> bool:
    """Say whether the memory that one worker may use is free, and half of the files that this process may open."""
    max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    has_files = max_files == resource.RLIM_INFINITY or psutil.Process().num_fds() < max_files / 2
    return has_files and free_memory_bytes() >= MEMORY_BYTES
