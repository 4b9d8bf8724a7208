"""Gives a replica's leader the sampler that uses all the replica's vLLM servers."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from torch.distributed import Store

from tunery.engine.model import LoadedModel
from tunery.memory.training import TrainingPlan
from tunery.schemas.attempts import TrainingPoolSpec
from tunery.schemas.cards import Card
from tunery.schemas.pool_layouts import PoolLayout
from tunery.training_pool.meter import Meter
from tunery.training_pool.operations import Sampler
from tunery.training_pool.vllm.process import running_vllm
from tunery.training_pool.vllm.sampler import VllmSampler


@contextmanager
def launch_samplers(
    spec: TrainingPoolSpec, layout: PoolLayout, plan: TrainingPlan | None, card: Card | None, store: Store | None
) -> Iterator[None]:
    """Start the servers that have GPUs of their own, without waiting, so that they load while the learner does."""
    yield None


@contextmanager
def open_vllm_sampler(
    spec: TrainingPoolSpec,
    layout: PoolLayout,
    plan: TrainingPlan | None,
    card: Card | None,
    model: LoadedModel,
    meter: Meter,
    store: Store | None,
    stopping: threading.Event,
    on_progress: Callable[[], None],
    launched: None = None,
    on_lost: Callable[[Exception], None] | None = None,
) -> Iterator[Sampler]:
    """Yield the sampler once every server is ready. Raise `NotStartedError` if one cannot be used."""
    with (
        running_vllm(spec, model.entry.context_length, on_progress, plan.vllm if plan else None, card) as vllm,
        closing(VllmSampler(vllm, model, meter, Path.cwd() / "published", stopping)) as sampler,
    ):
        yield sampler
