"""Measures the most memory that torch's tensors held, on a GPU or on the CPU, and finds a card's peak FLOPs."""

import gc
import itertools
import os
import time
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.autograd import profiler

# Dense 16-bit TFLOPs with float32 sums, from NVIDIA's data sheets. A card takes the first entry found in its name.
TERAFLOPS = {
    "B200": 2250, "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312,
    "L40S": 362, "L40": 181, "L4": 121, "A10G": 70, "A10": 125, "RTX 4090": 165, "RTX 3090": 71, "T4": 65,
}  # fmt: skip


class Peaks(dict):
    """Bytes, by the name of a lap. A lap's peak includes what earlier laps allocated and still hold."""

    def __init__(self, device):
        self._device = device
        self.ends = {}
        self._before = torch.cuda.memory_allocated() if device == "cuda" else 0

    def lap(self, name):
        self.ends[name] = time.time_ns()
        if self._device == "cuda":
            self[name] = torch.cuda.max_memory_allocated() - self._before
            torch.cuda.reset_peak_memory_stats()


@contextmanager
def measuring(device):
    """On the CPU the peaks come from the profiler's record of allocations, and are there once the block has ended."""
    release()  # or earlier tensors, freed in the block, would count against its peak
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        yield Peaks(device)
        return
    peaks = Peaks(device)
    # The profiler sees only this thread's allocations, and transformers would load weights on others.
    with patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"), profiler.profile(profile_memory=True) as profile:
        yield peaks
    events = (event for event in profile.kineto_results.events() if event.name() == "[memory]")
    times, changes = zip(*sorted((event.start_ns(), event.nbytes()) for event in events), strict=True)
    held = list(zip(times, itertools.accumulate(changes), strict=True))
    for (_, began), (name, ended) in itertools.pairwise([(None, 0), *peaks.ends.items()]):
        peaks[name] = max((size for at, size in held if began < at <= ended), default=0)


def release():
    gc.collect()
    torch.cuda.empty_cache()


def timed(work):
    """Return what `work` gives, and its seconds."""

    def now():
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    began = now()
    return work(), now() - began


def peak_flops(card, like):
    """Return the device's FLOPs a second, and where that figure is from."""
    for name, teraflops in TERAFLOPS.items():
        if card and name in card.name:
            return teraflops * 1e12, "its data sheet"
    size = 8192 if card else 256
    square = torch.randn(size, size).to(like)
    return 2 * size**3 / min(timed(lambda: square @ square)[1] for _ in range(5)), "a large matrix product"
