"""Loads a rank's part of the base model: a whole copy, or its shards of one.

transformers builds some weights in the process's own memory, such as a layer's experts, which it stacks. Each weight is
therefore moved to the rank's device, or cut down to the rank's rows, before the next one is read.
"""

import ctypes
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from platform import libc_ver

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AutoConfig, LlamaConfig, LlamaForCausalLM

from tunery.engine.faults import loading_model
from tunery.engine.model import LoadedModel, load_model
from tunery.learner.distributed.leader import Leader
from tunery.learner.distributed.ranks import LEADER, Ranks, joined
from tunery.learner.distributed.sharded_network import ShardedNetwork
from tunery.learner.distributed.shards import Shards
from tunery.learner.general.probe import can_share_prefixes
from tunery.learner.loss import RecipeLosses
from tunery.learner.paths import network_for
from tunery.schemas.models import HARDWARE_PROFILES, CatalogEntry, HardwareProfile
from tunery.schemas.pool_layouts import PoolLayout
from tunery.weights import model_folder

_M_MMAP_THRESHOLD = -3  # from glibc's malloc.h


@loading_model()
def load_on_rank(entry: CatalogEntry, planned: HardwareProfile | None, layout: PoolLayout) -> LoadedModel:
    """Return this rank's model, once every rank has loaded its own. A learner with one rank needs no `join` first.

    A follower must go straight on to `follow`, since the leader may already need it for a probe.
    """
    if layout.learner_ranks == 1:
        model = load_model(entry, planned)
        if layout.per_node > 1:  # the process also sees the samplers' GPUs
            model.network.recipe_losses = _local_recipe_losses(model)
        return model
    ranks = joined()
    hardware = planned or entry.hardware
    if layout.is_sharded:
        if hardware.quantises:
            raise ValueError(f"a base in {hardware.base_bits} bits cannot be sharded")
        model = _load_shards(entry, planned, ranks, layout.ranks_per_copy)
    elif hardware.quantises:
        model = _load_in_turn(entry, planned, ranks, layout.per_node)
    else:
        with _as_weights_are_read(entry, lambda weight: weight.to(ranks.device)):
            model = load_model(entry, planned)
    network = network_for(model)
    model.network.recipe_losses = _local_recipe_losses(model)
    ranks.meet()
    # NCCL connects and allocates its buffers at a first collective, which would otherwise be in a tenant's operation.
    for collective in (ranks.broadcast, ranks.sum_on_leader):
        collective(torch.zeros(1, device=ranks.device))
    if ranks.rank == LEADER:
        if isinstance(network, ShardedNetwork):
            network.shares_prefixes = can_share_prefixes(model, network)
        model.network.scorer = Leader(model, ranks)
    return model


def _load_shards(entry: CatalogEntry, planned: HardwareProfile | None, ranks: Ranks, count: int) -> LoadedModel:
    _return_freed_blocks()
    ranks.meet()
    group = ranks.subgroup(count)
    kept_rows = WeakIdKeyDictionary()  # by parameter, so that those of a dropped vision tower are freed with it

    def own_rows(weight: torch.Tensor) -> torch.Tensor:
        """Return the rows that FSDP2 gives this rank."""
        size = -(-len(weight) // count)
        return weight[group.rank() * size :][:size]

    def keep_own_rows(weight: torch.Tensor) -> torch.Tensor:
        kept_rows[weight] = own_rows(weight.detach()).to(ranks.device, copy=True)
        return weight.new_zeros((), device=ranks.device).expand(weight.shape)  # which takes no memory

    def fill(unit: torch.nn.Module) -> None:
        for weight in unit.parameters():
            if weight in kept_rows:
                weight.data = weight.new_empty(weight.shape)
                own_rows(weight.data).copy_(kept_rows.pop(weight))

    with _as_weights_are_read(entry, keep_own_rows):
        model = load_model(entry, planned)
    shards = Shards(model.network, ranks, group, fill)
    ranks.meet()
    model.network.fused = None  # the fast path reads its weights directly, so nothing would gather them
    model.network.general = ShardedNetwork(model, ranks, shards)
    return model


def _return_freed_blocks() -> None:
    """Have glibc give each large block back to the system when it is freed.

    By default it keeps blocks of up to 32 MB, and seldom reuses torch's. A rank on a CPU would then hold every layer
    that it has gathered, and take more memory than it does for the whole model.
    """
    if libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 * 1024)


def _load_in_turn(entry: CatalogEntry, planned: HardwareProfile | None, ranks: Ranks, per_node: int) -> LoadedModel:
    """Load on one rank of each node at a time. A base is read whole into the node's memory before it is quantised."""
    turns = min(per_node, ranks.count)
    own_turn = ranks.rank % turns
    for _ in range(own_turn):
        ranks.meet()
    model = load_model(entry, planned)
    for _ in range(own_turn, turns - 1):
        ranks.meet()
    return model


@contextmanager
def _as_weights_are_read(entry: CatalogEntry, convert: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """Replace the data of each weight with its conversion, as soon as transformers has put it into the network.

    The embeddings and the output head are left alone, since transformers compares them to decide whether to tie them.
    """
    config = AutoConfig.from_pretrained(model_folder(entry), trust_remote_code=False)
    vocabulary_size = config.get_text_config().vocab_size
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # its threads would read any number of weights ahead
    converted = WeakIdKeyDictionary()  # a tied weight is put in twice

    def on_registration(_: torch.nn.Module, __: str, weight: torch.nn.Parameter) -> None:
        was_read = getattr(weight, "_is_hf_initialized", False) and not weight.is_meta
        if was_read and weight.dim() and len(weight) != vocabulary_size and weight not in converted:
            converted[weight] = True
            with torch.no_grad():
                weight.data = convert(weight)

    with register_module_parameter_registration_hook(on_registration):
        yield


def _local_recipe_losses(model: LoadedModel) -> RecipeLosses:
    """Return TRL's losses, from a trainer that is told of neither the real network nor any GPU.

    On a GPU the trainer would make the first visible card the current one, and move the network there. Its losses are
    computed wherever their logprobs are, and by this rank alone.
    """
    config = LlamaConfig(vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    logging.getLogger("transformers.training_args").setLevel(logging.ERROR)  # it warns that it is not distributed
    return RecipeLosses(replace(model, network=LlamaForCausalLM(config), planned=HARDWARE_PROFILES["cpu"]))
