"""A shared replica keeps its adapters within their budget of memory."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from tests.support.server import eventually
from tests.training_pool.test_operations import STEP, cross_entropy, saved_bytes
from tunery.engine.model import load_model
from tunery.learner import scoring
from tunery.memory.budget import DoesNotFitError
from tunery.memory.dimensions import Dimensions
from tunery.memory.footprints import Footprints
from tunery.memory.shared_training import AdapterBudget
from tunery.runner.pool_client import PoolOutOfMemoryError
from tunery.schemas import pool_operations as wire
from tunery.schemas.pool_tickets import Ticket
from tunery.training_pool.residency import Residency, Resident
from tunery.training_pool.turns import AbandonedError


@pytest.fixture
def small_replica(start_replica, tiny_entry):
    """A replica with room for two adapters of rank 4."""
    footprints = Footprints(Dimensions.read(Path(tiny_entry.source)), tiny_entry.hardware)
    size = 2 * footprints.adapter_on_shared_replica(4, with_reference=False)
    return start_replica(
        load_model(tiny_entry), budget=AdapterBudget(size, 16, 8, footprints), residency=Residency(size)
    )


def in_memory(replica, names):
    states = {name: replica.adapters.caller(Ticket(name, name)).adapter.state for name in names}
    return "".join(name for name, state in states.items() if state.tensors()[0].numel())


def resident(folder, name):
    tensor = torch.arange(4.0)
    return Resident(1, lambda: [tensor], folder / name)


def test_the_least_recently_used_is_moved_out_and_nobody_is_billed_for_it(small_replica):
    first, second = small_replica.adapter("a"), small_replica.adapter("b")
    for client in (second, first):
        client.forward_backward(cross_entropy([1, 2]))
    before = small_replica.adapters.report().busy_seconds
    small_replica.adapter("c")
    assert in_memory(small_replica, "abc") == "ac"
    assert small_replica.adapters.report().busy_seconds == before
    assert second.optim_step(STEP).gradient_norm > 0
    assert in_memory(small_replica, "abc") == "bc"
    small_replica.adapters.drop(["c"])
    eventually(lambda: len(small_replica.pool.residency._in_memory) == 1)
    first.optim_step(STEP)
    assert in_memory(small_replica, "ab") == "ab"


def test_more_adapters_than_fit_train_at_once_to_the_bytes_that_they_get_with_room(small_replica, replica, tmp_path):
    def train(pool, name):
        client = pool.adapter(name)
        for _ in range(3):
            client.forward_backward(cross_entropy([1, 2]))
            client.forward_backward(cross_entropy([3]))
            client.optim_step(STEP)
        return saved_bytes(client, tmp_path / name)

    with ThreadPoolExecutor(5) as threads:
        found = list(threads.map(train, [small_replica] * 5, "abcde"))
    assert found == [train(replica, "alone")] * 5
    assert len(in_memory(small_replica, "abcde")) == 2


def test_an_adapter_comes_back_to_sample_even_if_the_sampler_rounds(small_replica):
    small_replica.pool.sampler.is_exact = False
    first, *_ = map(small_replica.adapter, "abc")
    request = wire.Sample(prompts=[wire.Prompt(token_ids=[1])], max_tokens=2)
    assert first.result(first.sample(request)[0]).token_ids
    assert in_memory(small_replica, "abc") == "ac"


def test_an_adapter_that_would_take_over_half_of_the_budget_is_refused(small_replica):
    with pytest.raises(DoesNotFitError, match=r"rank 5 needs .* Lower lora_rank"):
        small_replica.adapter("a", rank=5)
    assert small_replica.adapter("b", rank=4).forward_backward(cross_entropy([1])).loss > 0


def test_an_adapter_in_use_stays_and_the_wait_for_its_room_can_be_abandoned(tmp_path):
    residency = Residency(1)
    busy, waiting = resident(tmp_path, "a"), resident(tmp_path, "b")
    abandoned = threading.Event()
    with residency.holding(busy, threading.Event()):
        threading.Timer(0.05, abandoned.set).start()
        with pytest.raises(AbandonedError), residency.holding(waiting, abandoned):
            pass
        residency.move_out(busy)
        assert not busy.moved_out
    with residency.holding(waiting, threading.Event()):
        assert busy.moved_out


def test_an_adapters_overlapping_work_cannot_keep_another_adapter_out(tmp_path):
    def hold(name, each):
        with residency.holding(each, threading.Event()):
            order.append(name)

    residency = Residency(1)
    busy, waiting = resident(tmp_path, "a"), resident(tmp_path, "b")
    order = []
    with ThreadPoolExecutor(2) as threads, residency.holding(busy, threading.Event()):
        threads.submit(hold, "beside", busy).result()
        for count, (name, each) in enumerate([("other", waiting), ("later", busy)], 1):
            threads.submit(hold, name, each)
            eventually(lambda count=count: len(residency._waiting) == count)
    assert order == ["beside", "other", "later"]
    assert busy.tensors()[0].tolist() == [0, 1, 2, 3]


def test_a_move_that_fails_loses_nothing(tmp_path):
    residency = Residency(1)
    first, second = resident(tmp_path, "a"), resident(tmp_path, "b")
    with residency.holding(first, threading.Event()):
        first.path.mkdir()
    with pytest.raises(IsADirectoryError), residency.holding(second, threading.Event()):
        pass
    first.path.rmdir()
    residency.move_out(first)
    with residency.holding(first, threading.Event()):
        assert first.tensors()[0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("words", ["can't allocate memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED"])
def test_an_operation_that_runs_out_of_memory_has_freed_its_tensors_when_it_answers(replica, monkeypatch, words):
    held = []

    def exhaust(*_):
        cycle = [torch.ones(8)]
        cycle.append(cycle)
        held.append(weakref.ref(cycle[0]))
        raise RuntimeError(words)

    monkeypatch.setattr(scoring, "likelihood", exhaust)
    with suppress(PoolOutOfMemoryError):
        replica.adapter("a").forward_backward(cross_entropy([1, 2]))
    assert held[0]() is None
