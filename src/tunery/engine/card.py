"""Finds the GPU (the "card"), its driver and its free memory.

`python -m tunery.engine.card` prints the result as JSON, for a caller that must not import torch or start CUDA.
"""

import re
import subprocess
import sys
from pathlib import Path

from tunery.memory.budget import Capacity
from tunery.memory.footprints import GIB
from tunery.schemas.cards import MIN_DRIVER, Card
from tunery.schemas.jobs import JobError
from tunery.schemas.models import Precision

DRIVER_FILE = Path("/proc/driver/nvidia/version")
# Roughly what CUDA's context has taken by the time free memory can be read. `find_card` adds it back, because the
# plans in `tunery.memory` count the context themselves.
CONTEXT_BYTES = GIB // 2
# Sequences of varying length fragment torch's GPU memory unless its blocks can grow. torch reads this when it loads.
ALLOCATOR = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


class GpuUnavailableError(Exception):
    """The GPU cannot be used. The message says what the operator can do."""

    def job_error(self) -> JobError:
        return JobError(code="gpu_unavailable", message=f"The GPU cannot be used. For the operator: {self}")


def find_card() -> Card:
    """Describe the first GPU. This starts CUDA in the calling process."""
    import torch

    driver = driver_version()
    if not torch.cuda.is_available():
        raise GpuUnavailableError(why_unavailable(torch.version.cuda, driver))
    free, total = torch.cuda.mem_get_info()
    return Card(
        name=torch.cuda.get_device_name(),
        driver=driver,
        total_bytes=total,
        free_bytes=min(total, free + CONTEXT_BYTES),
        generation=torch.cuda.get_device_capability()[0],
        count=torch.cuda.device_count(),
    )


def smallest_card_bytes(count: int) -> int:
    """Return the memory of the smallest of the first `count` GPUs, without taking any of it."""
    import torch

    if not torch.cuda.is_available():
        raise GpuUnavailableError(why_unavailable(torch.version.cuda, driver_version()))
    if (found := torch.cuda.device_count()) < count:
        raise GpuUnavailableError(
            f"The training pool needs {count} GPUs on each node, and sees only {found}. On a cluster, check the device "
            "plugin. On one machine, lower TUNERY_TRAINING_GPUS or check CUDA_VISIBLE_DEVICES."
        )
    return min(int(torch.cuda.get_device_properties(index).total_memory) for index in range(count))


def find_card_in_subprocess() -> Card:
    """Run `find_card` in a subprocess, so that the calling process holds none of the GPU's memory."""
    result = subprocess.run([sys.executable, "-P", "-m", __spec__.name], capture_output=True, text=True)
    if result.returncode:
        raise GpuUnavailableError(result.stderr.strip().rpartition("\n")[2])
    return Card.model_validate_json(result.stdout)


def driver_version() -> str | None:
    if DRIVER_FILE.exists() and (match := re.search(r"\s(\d{3,}\.\d+(\.\d+)?)\s", DRIVER_FILE.read_text())):
        return match[1]
    return None


def why_unavailable(cuda: str | None, driver: str | None) -> str:
    """Explain why torch, built for this version of CUDA, sees no GPU."""
    if not cuda:
        return "This build of torch has no CUDA. Use the CUDA workload image, or install torch from PyPI."
    if not driver:
        return f"No NVIDIA driver was found. Install version {MIN_DRIVER} or later where the GPU is."
    if int(cuda.split(".")[0]) >= 13 and int(driver.split(".")[0]) < MIN_DRIVER:
        return f"NVIDIA's driver is {driver}, and CUDA {cuda} needs {MIN_DRIVER} or later. Upgrade the driver."
    return (
        f"NVIDIA's driver {driver} is loaded, but this process was given no GPU. On a cluster, check the device plugin "
        "and the placement's runtimeClassName. On one machine, check CUDA_VISIBLE_DEVICES."
    )


def require_precision(card: Card, precision: Precision) -> None:
    """Raise `GpuUnavailableError` if the GPU is too old for this precision."""
    if precision == "bfloat16" and card.generation < 8:
        advice = "Use an Ampere or later card, or add the model again with --precision float16 --replace."
        raise GpuUnavailableError(f"The {card.name} has no bfloat16. {advice}")


def capacity_of(card: Card, allowed_bytes: int | None) -> Capacity:
    """Return what is free on the card, or what the operator allows a workload if that is less."""
    return Capacity(min(card.free_bytes, allowed_bytes or card.free_bytes), card.count, card.total_bytes)


if __name__ == "__main__":
    try:
        print(find_card().model_dump_json())
    except GpuUnavailableError as error:
        sys.exit(str(error))
