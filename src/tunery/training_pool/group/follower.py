"""A follower: the first process of a node above 0, or a further rank that a node's first process has started."""

import multiprocessing
import os
import queue
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn

from setproctitle import setproctitle
from torch.distributed import DistError, Store
from torch.multiprocessing import start_processes

from tunery.engine.card import smallest_card_bytes
from tunery.learner.distributed import follow
from tunery.schemas.attempts import TrainingPoolSpec
from tunery.schemas.pool_layouts import PoolLayout
from tunery.training_pool.group.liveness import TICK_SECONDS, Silence, work_done
from tunery.training_pool.group.losses import GRACE_SECONDS, Loss, exit_with, loss_by_error, loss_by_exit, name_of
from tunery.training_pool.group.ranks import device_of, load_rank, peak_bytes, weight_bytes
from tunery.training_pool.group.rendezvous import (
    LOSS_KEY,
    ORDERS_KEY,
    Orders,
    Rendezvous,
    Status,
    listen_only_on,
    own_host,
    status_key,
)
from tunery.training_pool.process import set_up_process
from tunery.training_pool.vllm.node import serve_samplers
from tunery.weights import model_folder

_NO_LIMIT = timedelta(days=7)  # the leader has its own limits, and its silence ends the wait


class Children:
    """The ranks of a node but its first, each in a process of its own."""

    def __init__(self, spec: TrainingPoolSpec, node: int, rendezvous: Rendezvous) -> None:
        self._spec = spec
        self._node = node
        self._rendezvous = rendezvous
        self._processes: dict[int, BaseProcess] = {}
        self._layout: PoolLayout | None = None

    def start(self, orders: Orders) -> None:
        """Start the processes, from a thread that lives on: the kernel ends them when that thread ends."""
        self._layout = orders.layout
        ranks = orders.layout.ranks_on(self._node)[1:]
        arguments = (ranks, self._spec, orders, self._rendezvous)
        # They start afresh, since neither CUDA nor this process's threads would survive a fork.
        context = start_processes(_run_child, arguments, len(ranks), join=False, daemon=True, start_method="spawn")
        self._processes = dict(zip(ranks, context.processes, strict=True))

    def loss(self) -> Loss | None:
        """Return why a process has ended, if one has. A cause goes before its effects."""
        ended = {rank: status for rank, process in self._processes.items() if (status := process.exitcode) is not None}
        losses = [self._loss_of(rank, status) for rank, status in ended.items()]
        return min(losses, key=lambda loss: loss.node is None, default=None)

    def kill(self) -> None:
        for process in self._processes.values():
            process.kill()

    def _loss_of(self, rank: int, status: int) -> Loss:
        with suppress(OSError, ValueError):
            return Loss.model_validate_json(_loss_file(rank).read_bytes())
        return loss_by_exit(status, name_of(rank, self._spec.gpus, self._layout), self._node)


class _Follower:
    """Works on threads of its own, so that the main thread is free to handle signals and to watch the leader."""

    def __init__(self, number: int, spec: TrainingPoolSpec, rendezvous: Rendezvous, stopping: threading.Event) -> None:
        self.status = Status()
        self.layout: PoolLayout | None = None
        self._number = number
        self._spec = spec
        self._rendezvous = rendezvous
        self._stopping = stopping
        self._losses: queue.SimpleQueue[Loss] = queue.SimpleQueue()

    def start(self, task: Callable[[], object]) -> None:
        """Run a task on a new thread. If it raises, the follower is lost."""
        threading.Thread(target=self._run, args=[task], daemon=True).start()

    def send_statuses(self) -> NoReturn:
        store = self._rendezvous.connect()
        key = status_key(self._number)
        while True:
            self.status.work = work_done()
            self.status.stopping = self._stopping.is_set()
            self.status.peak_bytes = peak_bytes(device_of(self._number, self._spec))
            store.set(key, self.status.model_copy(update={"number": self.status.number + 1}).model_dump_json())
            store.check([key])  # unlike `set`, this waits for the leader's answer
            self.status.number += 1
            time.sleep(TICK_SECONDS)

    def be_rank(self, orders: Orders, store: Store) -> NoReturn:
        model = load_rank(self._number, self._spec, orders, store)
        self.status.weight_bytes = weight_bytes(model)
        follow(model)

    def wait_for_loss(self, other_loss: Callable[[], Loss | None] = lambda: None) -> Loss:
        """Return once a task has failed, the leader has fallen silent, or `other_loss` has found one."""
        silence = Silence(self._spec.silence_seconds)
        while True:
            with suppress(queue.Empty):
                own = self._losses.get(timeout=TICK_SECONDS)
                return (own.node is None and other_loss()) or own
            if loss := other_loss():
                return loss
            if how := silence.tick(self.status.number):
                return Loss(message=f"The leader, on node 0, {how}.", node=None)

    def _run(self, task: Callable[[], object]) -> None:
        try:
            task()
        except Exception as error:
            traceback.print_exception(error)
            gpus = self._spec.gpus
            name = name_of(self._number, gpus, self.layout)
            loss = loss_by_error(error, name, self._number // gpus.per_node)
            if loss.node is None:
                time.sleep(GRACE_SECONDS)
            self._losses.put(loss)


def run_node(spec: TrainingPoolSpec, node: int, rendezvous: Rendezvous, stopping: threading.Event) -> NoReturn:
    """Be the first process of a node above 0, until the replica ends."""
    host = own_host(spec.gpus)
    listen_only_on(host)
    follower = _Follower(node * spec.gpus.per_node, spec, rendezvous, stopping)
    children = Children(spec, node, rendezvous)

    def work() -> None:
        if spec.base_model.hardware.device == "cuda":
            follower.status.card_bytes = smallest_card_bytes(spec.gpus.per_node)
        follower.start(follower.send_statuses)
        follower.start(partial(model_folder, spec.base_model))  # downloads while the leader does
        store = rendezvous.connect()
        store.wait([ORDERS_KEY], _NO_LIMIT)
        orders = Orders.model_validate_json(store.get(ORDERS_KEY))
        follower.layout = orders.layout
        if orders.layout.sampler_gpus_on(node):
            follower.start(lambda: serve_samplers(spec, orders.layout, node, rendezvous.connect(), host))
        if orders.layout.ranks_on(node):
            children.start(orders)
            follower.be_rank(orders, store)

    follower.start(work)
    loss = follower.wait_for_loss(children.loss)
    if loss.node == node:
        # The leader is told before this node's connections break, and has time to report the cause itself.
        threading.Thread(target=_tell_leader, args=[rendezvous, loss], daemon=True).start()
        time.sleep(GRACE_SECONDS)
    exit_with(loss, node)


def _tell_leader(rendezvous: Rendezvous, loss: Loss) -> None:
    with suppress(DistError):
        rendezvous.connect().compare_set(LOSS_KEY, "", loss.model_dump_json())


def _run_child(index: int, ranks: range, spec: TrainingPoolSpec, orders: Orders, rendezvous: Rendezvous) -> NoReturn:
    rank = ranks[index]
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # torch has the kernel send this when the parent ends
    setproctitle(f"tunery: training rank {rank}")
    set_up_process()
    # Under "spawn", each lock that a library makes has a file in /dev/shm, which a killed process would leave behind.
    multiprocessing.set_start_method("fork", force=True)
    follower = _Follower(rank, spec, rendezvous, stopping)
    follower.layout = orders.layout
    follower.start(follower.send_statuses)
    follower.start(lambda: follower.be_rank(orders, rendezvous.connect()))
    try:
        _loss_file(rank).write_text(follower.wait_for_loss().model_dump_json())
    finally:
        os._exit(1)


def _loss_file(rank: int) -> Path:
    """Return where a child tells its parent why it ended."""
    return Path(f"rank-{rank}-loss.json")
