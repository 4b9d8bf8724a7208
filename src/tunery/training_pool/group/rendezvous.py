"""The store at which a replica's processes meet, and what they write there."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta

import psutil
from torch.distributed import TCPStore

from tunery.schemas.attempts import HOST_VARIABLE
from tunery.schemas.base import Input
from tunery.schemas.models import HardwareProfile
from tunery.schemas.pool_layouts import PoolGpus, PoolLayout

LOOPBACK = "127.0.0.1"
START_SECONDS = 300.0  # how long a process may take to import torch and reach the store
ORDERS_KEY = "group/orders"
LOSS_KEY = "group/loss"  # the `Loss` of the first node that failed


class Orders(Input):
    """What the leader has planned for every rank."""

    layout: PoolLayout
    planned: HardwareProfile


class Status(Input):
    """What a follower tells the leader about itself."""

    number: int = 0  # rises with each status, which shows that the follower is alive
    work: int = 0  # rises while it loads
    stopping: bool = False  # whether it was told that its machine is being taken back
    card_bytes: int | None = None  # the memory of its node's smallest GPU. Only a node's first process says
    weight_bytes: int = 0  # its part of the base model, once that is loaded
    peak_bytes: int = 0  # see `ranks.peak_bytes`


def status_key(follower: int) -> str:
    """Return the key of a follower's status. A follower has the number of its first GPU, which is also its rank."""
    return f"group/status/{follower}"


@dataclass(frozen=True)
class Rendezvous:
    """Where the leader's store listens."""

    host: str
    port: int

    def connect(self) -> TCPStore:
        """Return a new client. A client that waits for a key holds up its other calls, so each thread has its own."""
        return TCPStore(self.host, self.port, timeout=timedelta(seconds=START_SECONDS), wait_for_workers=False)


def open_store(host: str, port: int) -> tuple[TCPStore, Rendezvous]:
    """Start the store, on any free port if `port` is 0. Unless it is given a socket, it listens on every interface."""
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    store = TCPStore(
        host,
        port,
        is_master=True,
        timeout=timedelta(seconds=START_SECONDS),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, Rendezvous(host, port)


def own_host(gpus: PoolGpus) -> str:
    """Return the address at which the replica's other processes reach this one."""
    return os.environ.get(HOST_VARIABLE, LOOPBACK) if gpus.nodes > 1 else LOOPBACK


def listen_only_on(host: str) -> None:
    """Have gloo and NCCL use this address's interface, unless the operator has named one.

    Left alone, gloo looks the machine's name up in DNS, and NCCL avoids the loopback.
    """
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # without the sign, the name is a prefix
            return
    raise OSError(f"No network interface has the address {host}.")
