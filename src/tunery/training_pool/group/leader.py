"""The leader's side of a replica's group: it gathers the followers, gives them their orders and watches them."""

import os
import threading
import time
import traceback
from typing import NoReturn

from torch.distributed import DistError

from tunery.engine.attempt import Attempt
from tunery.engine.card import smallest_card_bytes
from tunery.engine.faults import report
from tunery.engine.model import LoadedModel
from tunery.learner.distributed import RankLostError
from tunery.schemas.attempts import RENDEZVOUS_PORT_VARIABLE, TrainingPoolSpec
from tunery.schemas.pool_layouts import PoolLayout
from tunery.training_pool.group.follower import Children
from tunery.training_pool.group.liveness import TICK_SECONDS, Silence, work_done
from tunery.training_pool.group.losses import GRACE_SECONDS, Loss, exit_with, loss_by_error, name_of
from tunery.training_pool.group.ranks import load_rank
from tunery.training_pool.group.rendezvous import (
    LOSS_KEY,
    ORDERS_KEY,
    Orders,
    Status,
    listen_only_on,
    open_store,
    own_host,
    status_key,
)


class Group:
    """A replica's followers, as the leader sees them. From its creation on, the loss of one ends this process.

    Use it as a context manager, on the main thread. `stopping` is set if any follower is told to stop.
    """

    def __init__(self, attempt: Attempt, spec: TrainingPoolSpec, stopping: threading.Event) -> None:
        gpus = spec.gpus
        self.layout: PoolLayout | None = None
        self.statuses: dict[int, Status] = {}  # the latest of each follower that has arrived
        self._attempt = attempt
        self._spec = spec
        self._stopping = stopping
        self._card_bytes = smallest_card_bytes(gpus.per_node) if spec.base_model.hardware.device == "cuda" else None
        self._nodes = range(gpus.per_node, gpus.count, gpus.per_node)  # the first process of each other node
        self._silences = {follower: Silence(spec.silence_seconds) for follower in self._nodes}
        self._is_loaded = False
        self._ending = threading.Lock()  # held for good by whichever thread ends the replica
        host = own_host(gpus)
        listen_only_on(host)
        port = int(os.environ.get(RENDEZVOUS_PORT_VARIABLE, 0))
        self._store, self.rendezvous = open_store(host, port)
        self._children = Children(spec, 0, self.rendezvous)
        threading.Thread(target=self._watch, daemon=True).start()

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception) and (isinstance(error, RankLostError | DistError) or self._known_loss()):
            self.end(error)
        self._ending.acquire()
        self._children.kill()

    def gather(self) -> int | None:
        """Wait until every node has arrived. Return the memory of the replica's smallest GPU, or None on a CPU."""
        while not all(follower in self.statuses for follower in self._nodes):
            self._attempt.progress()
            time.sleep(TICK_SECONDS / 5)
        cards = [self._card_bytes, *(self.statuses[follower].card_bytes for follower in self._nodes)]
        return min(filter(None, cards), default=None)

    def load(self, orders: Orders) -> LoadedModel:
        """Start the other ranks, and return the model once each has loaded its part."""
        self.layout = orders.layout
        self._store.set(ORDERS_KEY, orders.model_dump_json())
        self._children.start(orders)
        ranks = range(1, orders.layout.learner_ranks)
        self._silences = {rank: Silence(self._spec.silence_seconds) for rank in ranks} | self._silences
        model = load_rank(0, self._spec, orders, self.rendezvous.connect())
        self._is_loaded = True
        return model

    def end(self, error: Exception) -> NoReturn:
        """End the replica after an error in the leader. If that is only the effect of another's loss, report that."""
        traceback.print_exception(error)
        loss = self._loss_by(error)
        if loss.node is None or isinstance(error, ConnectionError):  # a sampler's own node may know more
            time.sleep(GRACE_SECONDS)
        known = self._known_loss()
        self._end(known if known and known.node is not None else loss)

    def _loss_by(self, error: Exception) -> Loss:
        return loss_by_error(error, name_of(0, self._spec.gpus, self.layout), node=0)

    def _watch(self) -> NoReturn:
        work = 0
        try:
            while not (loss := self._known_loss() or self._silent_follower()):
                statuses = self.statuses.values()
                if any(status.stopping for status in statuses):
                    self._stopping.set()
                earlier_work = work
                work = work_done() + sum(status.work for status in statuses)
                if work != earlier_work and not self._is_loaded:
                    self._attempt.progress()
                time.sleep(TICK_SECONDS)
        except Exception as error:
            traceback.print_exception(error)
            loss = self._loss_by(error)
        self._end(loss)

    def _known_loss(self) -> Loss | None:
        """Return the loss that another node has reported, or that of a rank on this node."""
        if self._store.check([LOSS_KEY]):
            return Loss.model_validate_json(self._store.get(LOSS_KEY))
        return self._children.loss()

    def _silent_follower(self) -> Loss | None:
        """Read each follower's status, and return the loss of one that has been silent for too long."""
        gpus = self._spec.gpus
        for follower, silence in self._silences.items():
            if self._store.check([status_key(follower)]):
                self.statuses[follower] = Status.model_validate_json(self._store.get(status_key(follower)))
            if how := silence.tick(self.statuses.get(follower, Status()).number):
                return Loss(message=f"{name_of(follower, gpus, self.layout)} {how}.", node=follower // gpus.per_node)
        return None

    def _end(self, loss: Loss) -> NoReturn:
        self._ending.acquire()
        try:
            report(self._attempt, loss.result)
        finally:
            exit_with(loss, node=0)
