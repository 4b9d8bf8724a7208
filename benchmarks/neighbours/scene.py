"""What the benchmark's loads are written with. Each module named `*_loads.py` lists its loads in `LOADS`."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.outside import Outside
from tests.support.server import Server, Tenant
from tunery.schemas.models import CatalogEntry


@dataclass
class Scene:
    """A running server with two tenants. The noisy tenant is new for each load, and has the default limits."""

    server: Server
    engine: str  # embedded or vllm
    entry: CatalogEntry  # the base model, whose `source` is a local folder
    quiet: Tenant
    noisy: Tenant
    outside: Outside  # a tenant's own service, which the server may call
    folder: Path  # an empty folder for the load's files


@dataclass(frozen=True)
class Load:
    """One way in which the noisy tenant loads the server."""

    name: str
    # Starts the load on entry, and returns once it is in full swing. On exit it stops the load.
    running: Callable[[Scene], AbstractContextManager]
    # Calls of the quiet tenant's to time, besides the usual ones. Each is also made before the load starts.
    probes: dict[str, Callable[[Scene], object]] = field(default_factory=dict)


@contextmanager
def without_pause(call, threads):
    """Repeat `call` on so many threads for as long as the context is open. Raise on exit if any call raised."""
    stopping = threading.Event()

    def repeat():
        while not stopping.is_set():
            call()

    with ThreadPoolExecutor(threads) as pool:
        loops = [pool.submit(repeat) for _ in range(threads)]
        try:
            yield
        finally:
            stopping.set()
    for loop in loops:
        loop.result()
