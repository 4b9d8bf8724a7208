"""The learner's process group: joining it, and the messages and collectives that pass between its ranks.

Messages go over gloo, and tensors on a GPU over NCCL. Nothing that arrives is ever unpickled.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store  # torch.distributed has them too, but not for mypy

LEADER = 0
_NO_LIMIT = timedelta(days=36_500)  # gloo takes a timeout of zero to mean the group's own
_joined: list["Ranks"] = []  # torch has one default process group for each process


class RankLostError(ConnectionError):
    """A rank has ended, has not answered in time, or is out of step with the others. None of them can go on."""


def join(store: Store, rank: int, world_size: int, device: torch.device | str, timeout: timedelta) -> None:
    """Start the process group, once every rank has called this with the same store.

    `timeout` limits that wait, and each later one within an operation, so it must be longer than the slowest pass.
    """
    device = torch.device(device)
    if device.type == "cuda":
        device = torch.device("cuda", device.index or 0)
        if rank == LEADER and device.index:
            raise ValueError("the leader must have the first visible GPU, since each of its threads starts on that one")
        torch.cuda.set_device(device)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        store=PrefixStore("learner", store),
        rank=rank,
        world_size=world_size,
        timeout=timeout,
    )
    _joined[:] = [Ranks(device, timeout)]


def joined() -> "Ranks":
    """Return the process group that `join` started, and make this rank's GPU the calling thread's current one."""
    if not _joined:
        raise RuntimeError("this process has not joined the learner's process group")
    ranks = _joined[0]
    if ranks.device.type == "cuda":
        torch.cuda.set_device(ranks.device)
    return ranks


class Ranks:
    """This rank's side of the process group. Once any exchange has failed, all later ones raise `RankLostError`."""

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        self.rank = dist.get_rank()
        self.count = dist.get_world_size()
        self.followers = range(LEADER + 1, self.count)
        self.device = device
        self._timeout = timeout
        self._is_lost = False

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Run a block that other ranks wait for. If it fails, they cannot be brought back into step."""
        if self._is_lost:
            raise RankLostError(f"Rank {self.rank} of the learner has already lost the other ranks.")
        try:
            yield
        except Exception as error:
            self._is_lost = True
            if isinstance(error, RankLostError):
                raise
            # The cause is not quoted: one that speaks of memory would be taken to fail only its own operation.
            raise RankLostError(f"Rank {self.rank} of the learner has lost the other ranks.") from error

    def send(self, message: bytes, rank: int, patiently: bool = False) -> None:
        """Send a message that is not empty, and return once the other rank has taken it."""
        with self.in_step():
            for tensor in (torch.tensor([len(message)]), torch.frombuffer(bytearray(message), dtype=torch.uint8)):
                self._wait(dist.isend(tensor, rank), patiently)

    def receive(self, rank: int, patiently: bool = False) -> bytearray:
        """Return the next message from a rank. `patiently` waits for as long as that rank stays connected."""
        with self.in_step():
            length = torch.zeros(1, dtype=torch.long)
            self._wait(dist.irecv(length, rank), patiently)
            message = bytearray(int(length))
            self._wait(dist.irecv(torch.frombuffer(message, dtype=torch.uint8), rank), patiently=False)
            return message

    def meet(self) -> None:
        """Wait, with no time limit, until every rank has called this."""
        if self.rank != LEADER:
            self.send(b"here", LEADER, patiently=True)
            self.receive(LEADER, patiently=True)
            return
        for rank in self.followers:
            self.receive(rank, patiently=True)
        for rank in self.followers:
            self.send(b"go on", rank)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Overwrite each follower's tensor with the leader's."""
        with self.in_step():
            dist.broadcast(tensor, LEADER)
            self._finish_on_device()

    def sum_on_leader(self, tensor: torch.Tensor) -> None:
        """Add every follower's tensor to the leader's."""
        with self.in_step():
            dist.reduce(tensor, LEADER)
            self._finish_on_device()

    def subgroup(self, size: int) -> dist.ProcessGroup:
        """Divide the ranks into groups of consecutive ones, and return this rank's. Every rank must call this."""
        with self.in_step():
            group: dist.ProcessGroup = dist.new_subgroups(size, timeout=self._timeout)[0]
            return group

    def _wait(self, work: dist.Work | None, patiently: bool) -> None:
        assert work
        work.wait(_NO_LIMIT if patiently else self._timeout)

    def _finish_on_device(self) -> None:
        """Wait for a collective that NCCL has only queued. It would otherwise run in the next tenant's turn."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
