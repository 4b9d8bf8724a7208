"""A GPU, as a workload finds it."""

from tunery.schemas.base import Input

# PyPI's torch is built for CUDA 13.
MIN_DRIVER = 580


class Card(Input):
    name: str
    driver: str | None
    total_bytes: int
    free_bytes: int  # for a process that has yet to start
    generation: int  # the major part of its compute capability
    count: int = 1
