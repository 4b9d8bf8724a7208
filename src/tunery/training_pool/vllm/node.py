"""Runs the vLLM servers of a node other than the leader's."""

from typing import NoReturn

from torch.distributed import Store

from tunery.schemas.attempts import TrainingPoolSpec
from tunery.schemas.pool_layouts import PoolLayout


def serve_samplers(spec: TrainingPoolSpec, layout: PoolLayout, node: int, store: Store, host: str) -> NoReturn:
    """Serve the leader on the address `host`, and raise `ConnectionError` if one of this node's servers is lost."""
    raise NotImplementedError
