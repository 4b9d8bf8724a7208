"""Gives each adapter on a shared replica an equal share of its disk, so that no job's files can fill it.

A full disk ends the replica for all of its jobs, and Kubernetes evicts a pod that passes its limit without any error.
So an adapter's size is checked once, when it is created, against the most that it could ever write.
"""

import os
import shutil
from pathlib import Path

from tunery.memory.budget import DoesNotFitError, format_bytes
from tunery.schemas.attempts import DISK_VARIABLE

# The most that an adapter has on the disk at once, in multiples of its weights:
# - 5 while it is moved out: the weights, their gradient, the reference and the optimiser's two moments
# - 3 for a checkpoint that is on its way in or out
# - 1 for vLLM's copy
COPIES_ON_DISK = 9
ADAPTERS_SHARE_OF_DISK = 0.9  # the rest is for logs and libraries' caches


def disk_share(folder: Path, max_adapters: int) -> int:
    """Return the bytes that each adapter may keep in `folder`, from the room that is free there and the pod's limit."""
    free = shutil.disk_usage(folder).free
    return int(ADAPTERS_SHARE_OF_DISK * min(free, int(os.environ.get(DISK_VARIABLE, free))) / max_adapters)


def require_room(weights_bytes: int, share: int | None) -> None:
    """Refuse an adapter that could outgrow its share. A replica with one job has no shares."""
    needed = COPIES_ON_DISK * weights_bytes
    if share is not None and needed > share:
        raise DoesNotFitError(
            f"The adapter may need {format_bytes(needed)} of disk, and this shared replica has {format_bytes(share)} "
            "for each job. Lower lora_rank, or use dedicated compute.",
            "lora_rank",
        )
