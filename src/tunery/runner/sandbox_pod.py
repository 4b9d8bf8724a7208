"""The program of a sandbox pod, in which one tenant's code is tried: `python -m tunery.runner.sandbox_pod`."""

import os
import signal
import sys
from pathlib import Path

from tunery.engine.attempt import Attempt
from tunery.graders.sandbox.pod_server import PodServer
from tunery.schemas.attempts import HOST_VARIABLE, Ports
from tunery.schemas.sandbox_pods import SandboxPodSpec


def main() -> None:
    """Serve sandboxes until the attempt ends."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # a container's first process ignores the signal by default
    attempt = Attempt()
    host = os.environ.get(HOST_VARIABLE, "127.0.0.1")
    with PodServer(host, attempt.spec(SandboxPodSpec), Path.cwd(), attempt.progress) as server:
        attempt.ports = Ports(engine=server.port, agent=server.port)
        attempt.send_heartbeat()
        server.serve_forever()


if __name__ == "__main__":
    main()
