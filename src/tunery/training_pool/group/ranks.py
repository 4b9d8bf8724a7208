"""What every rank does before its first operation, and how much memory it holds."""

from datetime import timedelta
from itertools import chain

import psutil
import torch
from torch.distributed import Store
from torch.distributed.tensor import DTensor

from tunery.engine.model import LoadedModel
from tunery.learner.distributed import join, load_on_rank
from tunery.schemas.attempts import TrainingPoolSpec
from tunery.training_pool.group.rendezvous import Orders

# How long a rank waits for the others in one collective. A lost process is noticed much sooner, by its silence.
COLLECTIVE_TIMEOUT = timedelta(minutes=10)


def device_of(rank: int, spec: TrainingPoolSpec) -> str:
    """Return a rank's device. Each process sees all its node's GPUs."""
    return f"cuda:{rank % spec.gpus.per_node}" if spec.base_model.hardware.device == "cuda" else "cpu"


def load_rank(rank: int, spec: TrainingPoolSpec, orders: Orders, store: Store) -> LoadedModel:
    """Join the other ranks, and load this rank's part of the model."""
    layout = orders.layout
    if layout.learner_ranks > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // len(layout.ranks_on(rank // layout.per_node))))
        join(store, rank, layout.learner_ranks, device_of(rank, spec), COLLECTIVE_TIMEOUT)
    return load_on_rank(spec.base_model, orders.planned, layout)


def weight_bytes(model: LoadedModel) -> int:
    """Return how much of the base model this rank holds."""
    tensors = chain(model.network.parameters(), model.network.buffers())
    return sum((each.to_local() if isinstance(each, DTensor) else each).nbytes for each in tensors)


def peak_bytes(device: str) -> int:
    """Return the most memory that this process's tensors have held on its GPU. On a CPU, return all that it holds."""
    if device == "cpu":
        return int(psutil.Process().memory_info().rss)
    return torch.cuda.max_memory_allocated(device) if torch.cuda.is_initialized() else 0
