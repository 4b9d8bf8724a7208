"""The program that a training pool's replica runs on each of its nodes: `python -m tunery.training_pool`."""

import os
import signal
import sys
import threading
import time
from typing import NoReturn

from tunery.engine.attempt import Attempt
from tunery.engine.card import GpuUnavailableError
from tunery.engine.faults import reporting
from tunery.memory.budget import DoesNotFitError
from tunery.schemas.attempts import NODE_VARIABLE, RENDEZVOUS_PORT_VARIABLE, Result, TrainingPoolSpec
from tunery.schemas.jobs import JobError
from tunery.training_pool.process import set_up_process

POLL_SECONDS = 0.5


def lead(attempt: Attempt, stopping: threading.Event) -> JobError:
    """Serve until the control plane stops the replica. Return an error if no other replica could start either."""
    try:
        spec = attempt.spec(TrainingPoolSpec)
        # Imported late, so that heartbeats are already being sent during the seconds that torch takes to load.
        from tunery.training_pool.replica import serve

        serve(attempt, spec, stopping)
    except DoesNotFitError as error:
        return JobError(code="does_not_fit", message=error.message, param=error.param)
    except GpuUnavailableError as error:
        return error.job_error()


def follow(attempt: Attempt, node: int, leader_host: str, stopping: threading.Event) -> NoReturn:
    """Work for the leader. Only the leader sends heartbeats and a result."""
    spec = attempt.spec(TrainingPoolSpec)
    from tunery.training_pool.group.follower import run_node
    from tunery.training_pool.group.rendezvous import Rendezvous

    run_node(spec, node, Rendezvous(leader_host, int(os.environ[RENDEZVOUS_PORT_VARIABLE])), stopping)


def wait_for_all_nodes(attempt: Attempt, stopping: threading.Event) -> str:
    """Return the leader's address, once every node runs. The control plane ends an attempt that waits too long."""
    while not (host := attempt.get("leader")):
        if stopping.is_set():
            sys.exit("The node was told to stop before the replica's other nodes had started.")
        time.sleep(POLL_SECONDS)
    return host.decode()


def main() -> NoReturn:
    set_up_process()
    # SIGTERM means that the machine is being taken back. The replica goes on, so that its jobs can save their work.
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    attempt = Attempt(with_heartbeats=False)
    if NODE_VARIABLE in os.environ:
        leader_host = wait_for_all_nodes(attempt, stopping)
        if node := int(os.environ[NODE_VARIABLE]):
            follow(attempt, node, leader_host, stopping)
    attempt.start_heartbeats()
    with reporting(attempt):
        attempt.post("result", Result(error=lead(attempt, stopping)))
    os._exit(0)  # tearing torch down takes seconds


if __name__ == "__main__":
    main()
