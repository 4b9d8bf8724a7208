"""Puts a limit on how long the server takes to stop."""

import logging
import os
import socket
import threading

import uvicorn

log = logging.getLogger(__name__)

# How long the server has, after the drain, to write the last charges and to stop its reconcilers and workloads.
CLOSING_SECONDS = 15


class PromptServer(uvicorn.Server):
    """A server whose process ends on time, even if a thread waits for a database that does not answer."""

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = threading.Timer((self.config.timeout_graceful_shutdown or 0) + CLOSING_SECONDS, _exit)
        deadline.daemon = True
        deadline.start()
        await super().shutdown(sockets)


def _exit() -> None:
    log.error("Background work did not stop within %d seconds, so the server exits without it.", CLOSING_SECONDS)
    os._exit(1)
