"""What a sharded rank holds of the base: while it loads, in a pass, and between passes."""

import ctypes
import gc
import re
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules.module import register_module_parameter_registration_hook

from tests.learner.distributed.comparing import adapter, grpo, rollouts, short_passes
from tests.support import families, tasks
from tests.support.ranks import REPLICATED, SHARDED, on_ranks, processes
from tunery.catalog.shipped import SHIPPED
from tunery.engine.tokens import SamplingParams
from tunery.learner.decoding.batches import sample
from tunery.learner.distributed import load_on_rank
from tunery.learner.distributed.ranks import joined
from tunery.schemas import pool_operations as wire

pytestmark = pytest.mark.services

LAYERS = 6


def size_of_weights(model):
    """Return the size of the whole base, in which tied weights count once."""
    return sum(weight.numel() * weight.element_size() for weight in model.network.parameters())


def tensor_bytes():
    """Return the size of the storage behind every tensor of this process."""
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages if storage.nbytes()}.values())


def resident_bytes():
    """Return this process's own resident memory, which leaves out the files that it maps."""
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def resident_bytes_in_use():
    ctypes.CDLL(None).malloc_trim(0)
    return resident_bytes()


class Peaks:
    """The most that each rank has held of something, beyond what it held before it loaded the model."""

    def __init__(self, measure):
        self.by_rank = processes.RawArray("q", 2)
        self._measure = measure

    def start(self):
        gc.freeze()  # so that `tensor_bytes` need not look through the libraries' objects
        self._before = self._measure()
        self._buffers = []
        all_gather = torch.distributed.all_gather_single

        def watched(whole, *arguments, **options):
            self._buffers.append(StorageWeakRef(whole.untyped_storage()))
            return all_gather(whole, *arguments, **options)

        torch.distributed.all_gather_single = watched

    def note(self, *_):
        while not all(buffer.expired() for buffer in self._buffers):
            time.sleep(0.001)  # gloo's own thread lets go of a gather's buffer just after it has ended
        rank = joined().rank
        self.by_rank[rank] = max(self.by_rank[rank], self._measure() - self._before)


def load_and_watch_rests(peaks, *arguments):
    """Load the model, and from then on measure what is held after each pass."""
    peaks.start()
    model = load_on_rank(*arguments)
    peaks.note()
    ranks = joined()
    receive = ranks.receive  # which the leader calls after its pass, and a follower after each command
    ranks.receive = lambda *arguments, **options: peaks.note() or receive(*arguments, **options)
    return model


def use_in_every_way(peaks, model):
    state = adapter(model, rank=1)
    request = grpo(rollouts([3, 2]))
    state.forward_backward(request)
    state.forward(wire.Forward(data=request.data))
    sample(model, state.weights, [[1, 2, 3]], SamplingParams(2, 1.0))
    peaks.note()
    state.forward_backward(grpo(rollouts([1])))
    return size_of_weights(model)


def count_gathered_layers(most, model, rank):
    """Count the layers that are whole whenever another is about to be gathered."""
    all_gather = torch.distributed.all_gather_single

    def counting(*arguments, **options):
        layers = model.network.get_decoder().layers
        most[rank] = max(most[rank], sum(not isinstance(next(layer.parameters()), DTensor) for layer in layers))
        return all_gather(*arguments, **options)

    torch.distributed.all_gather_single = counting


@pytest.mark.parametrize(
    ("name", "changes", "recomputes"),
    [
        ("llama3", {"tie_word_embeddings": True, "vocab_size": 2048}, False),  # whose embedding is a quarter of it
        pytest.param("qwen3-moe", {}, True, marks=pytest.mark.long),
    ],
)
def test_each_of_two_ranks_holds_about_half_and_frees_each_layer_after_its_use(tmp_path, name, changes, recomputes):
    entry = families.build(tmp_path, name, num_hidden_layers=LAYERS, **changes)
    peaks = Peaks(tensor_bytes)
    gathered = processes.RawArray("i", 2)
    weight_bytes = on_ranks(
        partial(use_in_every_way, peaks),
        entry,
        SHARDED,
        short_passes(entry, activation_checkpointing=recomputes),
        partial(count_gathered_layers, gathered),
        partial(load_and_watch_rests, peaks),
    )
    print([held / weight_bytes for held in peaks.by_rank])
    assert all(0.5 <= held / weight_bytes <= 0.6 for held in peaks.by_rank)
    assert list(gathered) == [1, 1]  # the one whose backward pass is next


def learn(model):
    adapter(model, rank=1).forward_backward(grpo(rollouts([3, 2])))
    return size_of_weights(model)


@pytest.mark.long
def test_each_of_two_ranks_has_at_most_60_percent_of_the_real_model_in_its_resident_memory():
    (entry,) = (each for each in SHIPPED if each.id == tasks.REAL_MODEL)
    whole = Peaks(resident_bytes_in_use)
    weight_bytes = on_ranks(learn, entry, REPLICATED, load=partial(load_and_watch_rests, whole))
    besides_weights = min(whole.by_rank) - weight_bytes  # such as the tokenizer
    assert 0 < besides_weights < 0.2 * weight_bytes
    # glibc also keeps some of the small blocks that a pass has freed, but it must not keep the gathered layers.
    for measure, limit in [(resident_bytes_in_use, 0.6), (resident_bytes, 0.75)]:
        sharded = Peaks(measure)
        on_ranks(learn, entry, SHARDED, load=partial(load_and_watch_rests, sharded))
        shares = [(held - besides_weights) / weight_bytes for held in sharded.by_rank]
        print(shares, besides_weights)
        assert 0.45 <= min(shares) <= max(shares) <= limit


def load_and_watch_loading(peaks, *arguments):
    peaks.start()
    with register_module_parameter_registration_hook(peaks.note):  # as each weight is read, and as it is sharded
        return load_on_rank(*arguments)


@pytest.mark.long
def test_no_rank_has_its_own_copy_of_all_the_experts_while_it_loads(tmp_path):
    sizes = {"num_hidden_layers": 24, "num_experts": 16, "moe_intermediate_size": 512}
    entry = families.build(tmp_path, "qwen3-moe", **sizes)
    peaks = Peaks(resident_bytes)
    weight_bytes = on_ranks(size_of_weights, entry, SHARDED, load=partial(load_and_watch_loading, peaks))
    print([held / weight_bytes for held in peaks.by_rank])
    assert all(0.45 <= held / weight_bytes <= 0.6 for held in peaks.by_rank)
