"""Gives each adapter on a shared replica an equal share of its pod's disk, so that no job's files can fill it.

Kubernetes evicts a pod that passes its limit, with no earlier error, and that would stop all of the replica's jobs.
So an adapter's size is checked once, when it is created, against the most that it could ever write.
On one machine there are no shares, since a job that was refused would get another replica on the same disk.
"""

import os

from tunery.memory.budget import DoesNotFitError, format_bytes
from tunery.schemas.attempts import DISK_VARIABLE, TrainingPoolSpec

PUBLISHED_VERSIONS = 3  # the most versions of one adapter on the disk for vLLM, as samplings may outlast an update
# The most that an adapter has on the disk at once, in multiples of its weights:
# - 5 while it is moved out: the weights, their gradient, the reference and the optimiser's two moments
# - 3 for a checkpoint that is on its way in or out
# - those that are published to vLLM
COPIES_ON_DISK = 5 + 3 + PUBLISHED_VERSIONS
ADAPTERS_SHARE_OF_DISK = 0.9  # the rest is for logs, libraries' caches and the files of jobs that are leaving


def disk_share(spec: TrainingPoolSpec) -> int | None:
    """Return the bytes of files that each adapter may have, or None if the replica has one job or no limit."""
    limit = os.environ.get(DISK_VARIABLE)
    return int(ADAPTERS_SHARE_OF_DISK * int(limit) / spec.max_adapters) if limit and not spec.sole_job else None


def require_room(weights_bytes: int, share: int | None) -> None:
    """Refuse an adapter that could outgrow its share."""
    needed = COPIES_ON_DISK * weights_bytes
    if share is not None and needed > share:
        raise DoesNotFitError(
            f"The adapter may need {format_bytes(needed)} of disk, and this shared replica has {format_bytes(share)} "
            "for each job. Lower lora_rank, or use dedicated compute.",
            "lora_rank",
        )
