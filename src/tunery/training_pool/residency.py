"""Keeps a training pool's adapters within their budget of memory, by moving the least recently used out to its disk.

Adapters are moved outside any turn, so no tenant is billed for a move. An operation takes its adapter's memory before
it waits for a turn, and never waits for memory while it holds either. So nothing here can deadlock.

An adapter's operation and its samplings may hold it at once. While another adapter waits for room, each new hold goes
behind that one, which could otherwise be kept out for ever.
"""

import ctypes
import gc
import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tunery.training_pool.turns import AbandonedError


class MovedOut:
    """Tensors whose contents are in a file. They keep their identity, so the optimiser's references stay valid.

    They are copied one at a time, so a move needs almost no memory of its own. A move that fails changes nothing.
    """

    def __init__(self, tensors: list[torch.Tensor], path: Path) -> None:
        self._tensors = tensors
        self._shapes = [tensor.shape for tensor in tensors]
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("wb") as file, _beside_computation(tensors):
                for tensor in tensors:
                    file.write(_bytes_of(tensor.detach().cpu().contiguous()))
        except Exception:
            path.unlink(missing_ok=True)
            raise
        for tensor in tensors:
            tensor.data = tensor.new_empty(0)

    def move_in(self) -> None:
        restored = [tensor.new_empty(shape) for tensor, shape in zip(self._tensors, self._shapes, strict=True)]
        with self._path.open("rb") as file, _beside_computation(restored):
            for tensor in restored:
                on_cpu = torch.empty_like(tensor, device="cpu")
                if file.readinto(_bytes_of(on_cpu)) != on_cpu.nbytes:
                    raise EOFError(f"{self._path} has been cut short.")
                tensor.copy_(on_cpu)
        for tensor, contents in zip(self._tensors, restored, strict=True):
            tensor.data = contents
        self._path.unlink()


@dataclass(eq=False)
class Resident:
    """One adapter, as `Residency` sees it. `bytes` is the most that it ever holds."""

    bytes: int
    tensors: Callable[[], list[torch.Tensor]]
    path: Path  # the file that it is moved out to
    moved_out: MovedOut | None = None
    moving_in: threading.Lock = field(default_factory=threading.Lock)


class Residency:
    """Decides which adapters are in memory. Those that wait for room get it in order of arrival."""

    def __init__(self, budget_bytes: float = math.inf) -> None:
        self._budget_bytes = budget_bytes
        self._changed = threading.Condition()
        self._in_memory: list[Resident] = []  # the least recently used first
        self._in_use = Counter[Resident]()  # how many blocks hold each
        self._leaving: set[Resident] = set()
        self._waiting: deque[object] = deque()  # a place in line for each block that waits

    @property
    def is_wanted(self) -> bool:
        """Whether any adapter is waiting for room."""
        return bool(self._waiting)

    @contextmanager
    def holding(self, resident: Resident, abandoned: threading.Event) -> Iterator[None]:
        """Keep an adapter in memory during the block. Raise `AbandonedError` if that is set while it waits for room."""
        self._admit(resident, abandoned)
        try:
            with resident.moving_in:
                if resident.moved_out:
                    resident.moved_out.move_in()
                    resident.moved_out = None
            yield
        finally:
            with self._changed:
                self._in_use -= Counter([resident])
                self._in_memory.remove(resident)
                if not resident.moved_out or resident in self._in_use:
                    self._in_memory.append(resident)
                self._changed.notify_all()

    def move_out(self, resident: Resident) -> None:
        """Move an adapter out, if it is in memory and no operation is using it."""
        with self._changed:
            if resident not in self._idle():
                return
            self._leaving.add(resident)
        self._finish_leaving(resident)

    def forget(self, resident: Resident) -> None:
        """Give back the room of an adapter that is being dropped."""
        with self._changed:
            self._changed.wait_for(lambda: resident not in self._leaving)
            if resident in self._in_memory:
                self._in_memory.remove(resident)
            resident.moved_out = None
            self._changed.notify_all()

    def _admit(self, resident: Resident, abandoned: threading.Event) -> None:
        """Wait until the adapter has room, moving idle ones out for it, and mark it as in use."""
        with self._changed:
            self._changed.wait_for(lambda: resident not in self._leaving)
            another_is_kept_out = self._waiting and not self._leaving
            if resident in self._in_memory and not another_is_kept_out:
                self._in_use[resident] += 1
                return
            place = object()
            self._waiting.append(place)
        try:
            while leaving := self._take_room(resident, place, abandoned):
                self._finish_leaving(leaving)
        finally:
            with self._changed:
                self._waiting.remove(place)
                self._changed.notify_all()

    def _take_room(self, resident: Resident, place: object, abandoned: threading.Event) -> Resident | None:
        """Wait until the adapter has taken its room and return None, or return one that must be moved out first."""
        with self._changed:
            while not abandoned.is_set():
                if self._waiting[0] is place and resident not in self._leaving:
                    others = [each for each in self._in_memory if each is not resident]
                    held_bytes = sum(each.bytes for each in others)
                    if not others or held_bytes + resident.bytes <= self._budget_bytes:
                        self._in_memory = [*others, resident]
                        self._in_use[resident] += 1
                        return None
                    if idle := self._idle():
                        self._leaving.add(idle[0])
                        return idle[0]
                self._changed.wait(0.5)
        raise AbandonedError

    def _idle(self) -> list[Resident]:
        return [each for each in self._in_memory if each not in self._in_use and each not in self._leaving]

    def _finish_leaving(self, resident: Resident) -> None:
        try:
            resident.moved_out = MovedOut(resident.tensors(), resident.path)
        finally:
            with self._changed:
                self._leaving.remove(resident)
                if resident.moved_out:
                    self._in_memory.remove(resident)
                self._changed.notify_all()


def release_unused_memory() -> None:
    """Free the tensors that only cycles of references hold, and hand what the allocators cache back to the system."""
    gc.collect()
    torch.cuda.empty_cache()
    with suppress(AttributeError):  # only glibc has this function
        ctypes.CDLL(None).malloc_trim(0)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return memoryview(tensor.view(-1).view(torch.uint8).numpy().data)


@contextmanager
def _beside_computation(tensors: list[torch.Tensor]) -> Iterator[None]:
    """On a GPU, give the block's copies their own stream. They would otherwise delay the tenant whose turn it is."""
    if not any(tensor.is_cuda for tensor in tensors):
        yield
        return
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())  # kernels in the queue may still use this memory
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()
