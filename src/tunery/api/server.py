"""Runs the API with uvicorn. This is what `tunery serve` calls."""

import gc
import logging
import socket

import uvicorn

from tunery.accounts.keys import ensure_admin_key
from tunery.api import logs
from tunery.api.app import create_app
from tunery.api.guard import SESSION_PATH
from tunery.api.header_limit import HeaderLimitProtocol
from tunery.api.shutdown import PromptServer
from tunery.api.stalled_clients import StalledClientProtocol
from tunery.core.compute.local_tools import with_local_tools
from tunery.core.errors import StartupError
from tunery.core.settings import Settings
from tunery.graders.sandbox.process import SandboxUnavailableError
from tunery.memory.heap import share_one_heap
from tunery.operations.startup import open_platform
from tunery.schemas.rollouts import MAX_REPORT_BYTES

log = logging.getLogger(__name__)

# The address at which a server that listens on all interfaces can reach itself.
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
# A workload that answers no ping for this long is taken for lost, and its OpenEnv sessions are closed.
PING_TIMEOUT_SECONDS = 60
# A request fails if it is sent just as the server closes an idle connection, so the other side must close first.
# httpx does after 5 seconds, and load balancers commonly after 60.
KEEP_ALIVE_SECONDS = 75


class HttpProtocol(HeaderLimitProtocol, StalledClientProtocol):
    """uvicorn's HTTP protocol, with limits on what a client can make the server buffer in either direction."""

    def _should_upgrade_to_ws(self) -> bool:
        """Take a WebSocket on its one route. Anywhere else, a request for one is answered as plain HTTP."""
        return bool(SESSION_PATH.fullmatch(self.url.decode("latin-1")))


def serve(settings: Settings, host: str, port: int) -> None:
    """Serve the API until the process is told to stop. Port 0 takes any free port."""
    share_one_heap()
    as_json = settings.log_format == "json"
    logs.configure(as_json)
    if as_json and not settings.admin_key:
        raise StartupError("With JSON logs, set TUNERY_ADMIN_KEY. A generated key would be printed into the log.")
    settings = with_local_tools(settings)
    listeners = [_listen(host, number) for number in (port, settings.public_port) if number is not None]
    reachable_host = _LOOPBACK.get(host, host)
    url_host = f"[{reachable_host}]" if ":" in reachable_host else reachable_host
    url = f"http://{url_host}:{listeners[0].getsockname()[1]}"
    with open_platform(settings, url) as platform:
        app = create_app(platform)
        try:
            # On a cluster, graders run in other pods, which test their own sandboxes.
            if settings.compute == "local" and not app.state.grader_runs.confined:
                log.warning("Graders run unconfined: tenants' code can do whatever this server can.")
        except SandboxUnavailableError as error:
            log.warning("Every job will fail. %s", error)
        if admin_key := ensure_admin_key(platform):
            print(f"The admin key is shown only this once:\n\n    export TUNERY_ADMIN_KEY={admin_key}\n")
        if as_json:
            logs.requests.info("Tunery is listening on %s", url)
        else:
            print(f"Tunery is listening on {url}\nThe console is at {url}/console", flush=True)
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            http=HttpProtocol,
            ws="websockets-sansio",
            ws_max_size=MAX_REPORT_BYTES,
            ws_per_message_deflate=False,
            ws_ping_timeout=PING_TIMEOUT_SECONDS,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.drain_seconds,
        )
        # The objects that exist by now live as long as the process, and scanning them for garbage slows every request.
        gc.freeze()
        gc.enable()  # the CLI turns collection off, to import faster
        PromptServer(config).run(listeners)


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise StartupError(f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port.") from None
