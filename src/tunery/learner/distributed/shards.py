"""Divides a frozen base among the ranks that share one copy of it, with FSDP2, and keeps those ranks in step.

Each decoder layer is one unit, which is gathered only while it runs. The rest (the embeddings, the last norm and the
output head) is one more unit, the root, which is gathered for a whole pass.

Nothing in the base takes a gradient, so a pass's only collectives are those gathers, and their order is known
beforehand. A rank whose pass fails half-way takes part in the remaining gathers all the same, so the others can finish.
A rank with nothing to learn from does likewise from the start, which is a dummy pass that computes nothing.
"""

import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from tunery.learner.distributed.commands import Extent
from tunery.learner.distributed.ranks import Ranks


class Shards:
    """Shards a network over the ranks of `group`, a unit at a time.

    `fill` is called with each unit just before it is sharded. It must give its parameters at least this rank's rows.
    """

    def __init__(
        self, network: Any, ranks: Ranks, group: dist.ProcessGroup, fill: Callable[[torch.nn.Module], None]
    ) -> None:
        self.count = group.size()
        self.is_gathering = False
        self._ranks = ranks
        self._root = network
        self._layers: list[Any] = [each for each in network.modules() if isinstance(each, GradientCheckpointingLayer)]
        self._due: deque[Any] = deque()  # the units that this pass has yet to gather, in order
        if not self._layers:
            raise ValueError(f"the {network.config.model_type} architecture has no layers that could be sharded")
        network.requires_grad_(False)
        mesh = DeviceMesh.from_group(group, ranks.device.type)
        for unit in [*self._layers, network]:
            fill(unit)
            scalars = {parameter for parameter in unit.parameters() if not parameter.dim()}  # they have no rows
            fully_shard(unit, mesh=mesh, reshard_after_forward=unit is not network, ignored_params=scalars)
            unit.set_custom_all_gather(_AllGather(partial(self._all_gather, unit)))

    @contextmanager
    def gathering(self, extent: Extent) -> Iterator[None]:
        """Let a block run one pass, or any first part of it. Afterwards the rank holds only its own shards again.

        Every rank of the group must enter this with the same extent.
        """
        layers = {"head": [], "forward": self._layers, "backward": self._layers + self._layers[::-1]}[extent]
        self._due = deque([self._root, *layers])
        self.is_gathering = True
        try:
            self._root.unshard()
            yield
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold activations, and the gathers need room
            raise
        finally:
            self.is_gathering = False
            self._finish()

    def _finish(self) -> None:
        with self._ranks.in_step():
            self._root.reset_iter_state()  # which also frees every unit that is still gathered
            for unit in list(self._due):
                unit.unshard()
                unit.reshard()

    def _all_gather(self, unit: Any, whole: torch.Tensor, own: torch.Tensor, group: dist.ProcessGroup) -> None:
        """Gather a unit if it is the next that is due. The other ranks would otherwise send another unit's shards."""
        if not self._due or self._due[0] is not unit:
            model_type = self._root.config.model_type
            raise ValueError(f"the {model_type} architecture cannot be sharded, since its layers do not run in order")
        with self._ranks.in_step():
            dist.all_gather_single(whole, own, group=group)
        self._due.popleft()


class _AllGather:
    """What FSDP2 takes in place of its own call of torch's all-gather."""

    def __init__(self, all_gather: Callable[[torch.Tensor, torch.Tensor, dist.ProcessGroup], None]) -> None:
        self._all_gather = all_gather

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        with torch.inference_mode(False):  # gloo writes to it from another thread, which is not in that mode
            return torch.empty(size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> None:
        """Queue the gather on the current stream. FSDP2 overlaps it with computation by choosing that stream."""
        self._all_gather(output_tensor, input_tensor, group)
