"""Finds this machine's GPUs, and decides which of them each local workload gets."""

import logging
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

from tunery.core.compute.types import Workload
from tunery.schemas.cards import Card

log = logging.getLogger(__name__)

WAITING_FOR_GPU = "a free GPU"


@dataclass(frozen=True)
class LocalGpus:
    """The GPUs that workloads may have, by their ids in `CUDA_VISIBLE_DEVICES`."""

    ids: Sequence[str]
    workloads_each: int = 1

    @classmethod
    def find(cls, workload_bytes: int | None = None) -> Self:
        """Return the GPUs that this process can see. A GPU takes as many workloads of this size as it has room for."""
        card = first_card()
        count = card.count if card else 1  # a workload that is given an unusable GPU reports what is wrong with it
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
        workloads_each = card.total_bytes // workload_bytes if card and workload_bytes else 1
        return cls(visible.split(",")[:count], max(1, workloads_each))

    def assign(self, waiting: Iterable[Workload], held: Iterable[str]) -> dict[str, list[str]]:
        """Return the GPUs of each waiting workload that can start, by its name. `held` has an id for each use of one.

        Engines go first, since a job that holds GPUs may be waiting for one to answer. The others go in order of
        arrival, so that small workloads cannot keep a large one waiting for ever.
        """
        users = Counter(held)
        assigned = {}
        for workload in sorted(waiting, key=lambda workload: workload.kind != "engine"):
            free = sorted((gpu for gpu in self.ids if users[gpu] < self.workloads_each), key=users.__getitem__)
            wanted = min(workload.gpus.per_node, len(self.ids))
            if len(free) < wanted:
                break
            assigned[workload.name] = free[:wanted]
            users.update(free[:wanted])
        return assigned


@cache
def first_card() -> Card | None:
    """Describe the first GPU, or return None if it is unusable. A subprocess asks: the server never imports torch."""
    probe = subprocess.run([sys.executable, "-P", "-m", "tunery.engine.card"], capture_output=True, text=True)
    if probe.returncode:
        log.warning("The GPU cannot be used. %s", probe.stderr.strip().rpartition("\n")[2])
        return None
    return Card.model_validate_json(probe.stdout)
