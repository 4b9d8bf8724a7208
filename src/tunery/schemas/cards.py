"""The description of a GPU (a "card"), as a workload measures it."""

from tunery.schemas.base import Input

# The oldest NVIDIA driver that works, since PyPI's torch is built for CUDA 13.
MIN_DRIVER = 580


class Card(Input):
    name: str
    driver: str | None
    total_bytes: int
    free_bytes: int  # the memory that a newly started process would find free
    generation: int  # the major version of the card's CUDA compute capability
    count: int = 1
