"""Gives a replica's leader the sampler that uses all the replica's vLLM servers."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch
from torch.distributed import Store

from tunery.engine.model import LoadedModel
from tunery.memory.training import TrainingPlan
from tunery.schemas.attempts import TrainingPoolSpec
from tunery.schemas.cards import Card
from tunery.schemas.pool_layouts import PoolLayout
from tunery.training_pool.disk_share import PUBLISHED_VERSIONS
from tunery.training_pool.meter import Meter
from tunery.training_pool.operations import Sampler
from tunery.training_pool.vllm.node import POLL_SECONDS, announce_sizes, relay_url_of
from tunery.training_pool.vllm.process import (
    START_SECONDS,
    Launched,
    NotStartedError,
    gpus_of_servers,
    launch,
    wait_for,
)
from tunery.training_pool.vllm.relay import authorization
from tunery.training_pool.vllm.sampler import VllmSampler
from tunery.training_pool.vllm.servers import Server
from tunery.training_pool.vllm.sizes import Sizes, server_limits

OTHER_NODES_SECONDS = 2 * START_SECONDS  # another node may have to download the model first


@contextmanager
def launch_samplers(
    spec: TrainingPoolSpec, layout: PoolLayout, plan: TrainingPlan | None, card: Card | None, store: Store | None
) -> Iterator[Launched | None]:
    """Start the servers that have GPUs of their own, on every node, so that they load while the learner does.

    This does not wait for them. It yields None if there are none: a server on the learner's GPU starts after it.
    """
    if not layout.sampler_replicas:
        yield None
        return
    with _launch_everywhere(spec, layout, plan, card, store) as launched:
        yield launched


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
    launched: Launched | None = None,
    on_lost: Callable[[Exception], None] | None = None,
) -> Iterator[Sampler]:
    """Yield the sampler once every server is ready. Raise `NotStartedError` if one cannot be used.

    `launched` is from `launch_samplers`. `on_lost` is called if a server is lost before `stopping` is set.
    """
    with ExitStack() as stack:
        if launched is None:
            torch.cuda.empty_cache()  # or vLLM would count the memory that torch only caches as in use
            launched = stack.enter_context(_launch_everywhere(spec, layout, plan, card, store))
        servers = [Server(vllm.url, vllm.headers) for vllm in wait_for(launched, on_progress)]
        if store is not None:
            servers += _other_nodes_servers(spec, layout, store, on_progress)
        limits = server_limits(spec, plan.vllm if plan else None)
        max_versions = limits.adapter_slots if spec.sole_job else PUBLISHED_VERSIONS
        sampler = VllmSampler(servers, limits, max_versions, model, meter, Path.cwd() / "published", stopping)
        stack.enter_context(closing(sampler))
        if on_lost:
            sampler.watch(on_lost)
        yield sampler


@contextmanager
def _launch_everywhere(
    spec: TrainingPoolSpec, layout: PoolLayout, plan: TrainingPlan | None, card: Card | None, store: Store | None
) -> Iterator[Launched]:
    sizes = Sizes(plan.context_length, plan.vllm, card) if plan else Sizes(spec.base_model.context_length)
    if store is not None:
        announce_sizes(store, sizes)
    with launch(spec, layout, 0, sizes) as launched:
        yield launched


def _other_nodes_servers(
    spec: TrainingPoolSpec, layout: PoolLayout, store: Store, on_progress: Callable[[], None]
) -> list[Server]:
    nodes = [node for node in range(1, layout.nodes) if gpus_of_servers(layout, node)]
    deadline = time.monotonic() + OTHER_NODES_SECONDS
    while True:
        relays = {node: relay_url_of(store, node) for node in nodes}
        if all(relays.values()):
            break
        if time.monotonic() > deadline:
            raise NotStartedError("The training pool's vLLM did not start in time on one of its nodes.")
        on_progress()
        time.sleep(POLL_SECONDS)
    headers = {"Authorization": authorization(spec)}
    return [
        Server(f"{url}/servers/{number}", headers, url)
        for node, url in relays.items()
        for number in range(len(gpus_of_servers(layout, node)))
    ]
