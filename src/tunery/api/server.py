"""Runs the app on a socket."""

import gc
import logging
import os
import shutil
import socket
import sysconfig
from pathlib import Path

import uvicorn

from tunery.api.app import create_app, open_platform
from tunery.core.errors import StartupError
from tunery.core.keys import ensure_admin_key
from tunery.core.settings import Settings
from tunery.graders.sandbox import SandboxUnavailableError

log = logging.getLogger(__name__)

DRAIN_SECONDS = 10
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def serve(settings: Settings, host: str, port: int) -> None:
    """Serve until a signal comes. Port 0 takes any free port."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    if settings.engine == "vllm":
        # Workloads have working folders of their own, and the environment that holds vLLM need not be active.
        places = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        if not (found := shutil.which(settings.vllm_command, path=places)):
            raise StartupError(f'{settings.vllm_command} was not found. Install ".[vllm]", or set TUNERY_VLLM_COMMAND.')
        settings = settings.model_copy(update={"vllm_command": str(Path(found).absolute())})
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise StartupError(f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port.") from None
    own_host = _LOOPBACK.get(host, host)
    url = f"http://{f'[{own_host}]' if ':' in own_host else own_host}:{listener.getsockname()[1]}"
    with listener, open_platform(settings, url) as platform:
        app = create_app(platform)
        try:
            if not app.state.grader_runs.confined:
                log.warning("Graders run unconfined: tenants' code can do whatever this server can.")
        except SandboxUnavailableError as error:
            log.warning("Every job will fail. %s", error)
        if admin_key := ensure_admin_key(platform):
            print(f"The admin key is shown only this once:\n\n    export TUNERY_ADMIN_KEY={admin_key}\n")
        print(f"Tunery is listening on {url}", flush=True)
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            ws="none",
            proxy_headers=False,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        gc.freeze()  # what is loaded by now lives for good, and collecting over it slows every request
        uvicorn.Server(config).run([listener])
