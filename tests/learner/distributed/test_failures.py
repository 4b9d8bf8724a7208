"""An error on any rank fails only its operation. A rank that is lost gives `RankLostError`, and never a hang."""

import os
import signal
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.learner.distributed.comparing import (
    UNEVEN,
    adapter,
    assert_same_result,
    gradient,
    grpo,
    on_one_rank,
    rollouts,
    short_passes,
    supervised,
)
from tests.support import tiny
from tests.support.ranks import REPLICATED, SHARDED, TWO_BY_TWO, on_ranks, processes
from tunery.engine.faults import CannotLoadError
from tunery.engine.tokens import SamplingParams
from tunery.learner.decoding.batches import sample
from tunery.learner.distributed import RankLostError, follower, leader, load_on_rank
from tunery.learner.distributed.ranks import joined
from tunery.learner.trees import PrefixTree
from tunery.schemas import pool_operations as wire
from tunery.training_pool.failures import failure_of
from tunery.training_pool.turns import AbandonedError

pytestmark = pytest.mark.services

LAYOUTS = [pytest.param(REPLICATED, id="replicated"), pytest.param(SHARDED, id="sharded")]
WITH_FOUR_RANKS = [*LAYOUTS, pytest.param(TWO_BY_TWO, id="2x2", marks=pytest.mark.long)]


class Fault:
    """Lets the leader's check say on which rank, where and after how many calls `action` happens once."""

    def __init__(self, action):
        self._action = action
        self._place = processes.RawArray("c", 40)
        self._calls_left = processes.RawValue("i")

    def arm(self, rank, place, after=0):
        self._calls_left.value = after
        self._place.value = f"{rank} {place}".encode()

    def install(self, _, rank):
        def passing(place):
            if self._place.value == f"{rank} {place}".encode():
                self._calls_left.value -= 1
                if self._calls_left.value < 0:
                    self._place.value = b""
                    self._action()

        def before(place, function):
            return lambda *arguments, **options: passing(place) or function(*arguments, **options)

        attend = before("forward", PrefixTree.attend)

        def attend_and_watch(*arguments):
            outputs = attend(*arguments)
            if outputs.requires_grad:
                outputs.register_hook(lambda _: passing("backward"))
            return outputs

        PrefixTree.attend = attend_and_watch
        follower._Follower._make_room = before("buffer", follower._Follower._make_room)
        for module in (leader, follower):
            module.parameters_to_vector = before("flattening", module.parameters_to_vector)


def run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory")


def kill_this_rank():
    os.kill(os.getpid(), signal.SIGKILL)


def abandon():
    raise AbandonedError


def check_failures(fault, model):
    ours, theirs = adapter(model), adapter(on_one_rank(model))
    request = grpo(rollouts(UNEVEN * 2))
    assert_same_result(ours, theirs, request)

    def failure(request):
        """Return why an operation fails, having seen that it changes nothing and that the next one is right."""
        before = gradient(ours)
        with pytest.raises(Exception) as raised:
            ours.forward_backward(request)
        assert torch.equal(gradient(ours), before)
        ours.on_progress = lambda: None
        assert_same_result(ours, theirs, grpo(rollouts([2, 2])))
        return failure_of(raised.value)

    # The model has two layers, so a fourth call is in the second round, once the first has added to the gradient.
    places = [(rank, place, after) for rank in (0, 1) for place in ("forward", "backward") for after in (0, 3)]
    for place in [*places, (1, "buffer"), (0, "flattening"), (1, "flattening", 1)]:
        fault.arm(*place)
        assert failure(request).code == "out_of_memory", place

    for bad in (0, 1):  # each rank has one of the two sequences
        data = supervised(rollouts([1, 1])).data
        data[bad].values["weights"] = [1e38] * len(data[bad].targets)
        assert failure(wire.ForwardBackward(data=data, loss=wire.TokenLoss(name="cross_entropy"))).code == "not_finite"
        data[bad].values = {}
        refusal = failure(wire.ForwardBackward(data=data, loss=wire.TokenLoss(name="cross_entropy")))
        assert refusal.code == "invalid_input"
        assert "weights" in refusal.message

    ours.on_progress = abandon
    assert failure(request).code == "abandoned"

    fault.arm(0, "forward", 1)
    with pytest.raises(torch.OutOfMemoryError):
        sample(model, ours.weights, [[1, 2, 3]], SamplingParams(2, 1.0))
    assert_same_result(ours, theirs, request)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_error_on_either_rank_fails_only_its_operation(tiny_entry, layout):
    fault = Fault(run_out_of_memory)
    on_ranks(partial(check_failures, fault), tiny_entry, layout, short_passes(tiny_entry), fault.install)


def check_lost(fault, place, model):
    state = adapter(model)
    request = grpo(rollouts(UNEVEN * 2))
    fault.arm(joined().count - 1, place, after=1)
    for _ in range(2):
        with pytest.raises(RankLostError) as raised:
            state.forward_backward(request)
        assert failure_of(raised.value) is None  # which ends the replica
    assert all(tensor.grad is None for tensor in state.weights.tensors)


@pytest.mark.parametrize("layout", WITH_FOUR_RANKS)
@pytest.mark.parametrize("place", [pytest.param("forward", marks=pytest.mark.long), "backward"])
def test_a_follower_that_is_killed_in_the_middle_of_a_pass_is_lost(tiny_entry, layout, place):
    fault = Fault(kill_this_rank)
    planned = short_passes(tiny_entry)
    on_ranks(
        partial(check_lost, fault, place), tiny_entry, layout, planned, fault.install, killed=[layout.learner_ranks - 1]
    )


def shorten_timeout(seconds, *_):
    """Shorten the limit on every wait. That of joining and loading stays long, since a busy machine may need it."""
    ranks = joined()
    ranks._timeout = timedelta(seconds=seconds)
    for group in dist.distributed_c10d._world.pg_map:
        group.set_timeout(ranks._timeout)


def hang_until(event):
    event.wait()


def check_hung(fault, released, model):
    state = adapter(model)
    shorten_timeout(0.5)
    fault.arm(1, "forward")
    with pytest.raises(RankLostError):
        state.forward_backward(grpo(rollouts(UNEVEN)))
    released.set()


@pytest.mark.long
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_follower_that_hangs_is_lost_when_the_timeout_ends(tiny_entry, layout):
    released = processes.Event()
    fault = Fault(partial(hang_until, released))
    on_ranks(partial(check_hung, fault, released), tiny_entry, layout, short_passes(tiny_entry), fault.install)


def wait_for_a_command(is_waiting, _, rank):
    """Have a follower wait for its first command under a short timeout, which is made long again once one comes."""
    if rank:
        ranks = joined()
        wait = ranks._wait

        def wait_once(work, patiently):
            ranks._wait = wait
            shorten_timeout(0.05)
            is_waiting.set()
            wait(work, patiently)
            shorten_timeout(600)

        ranks._wait = wait_once


def check_idling(is_waiting, model):
    is_waiting.wait()
    time.sleep(0.5)  # ten times the follower's timeout. A slow machine only makes it longer
    assert_same_result(adapter(model), adapter(on_one_rank(model)), grpo(rollouts(UNEVEN)))


def test_a_follower_may_idle_for_longer_than_the_timeout(tiny_entry):
    is_waiting = processes.Event()
    prepare = partial(wait_for_a_command, is_waiting)
    on_ranks(partial(check_idling, is_waiting), tiny_entry, REPLICATED, short_passes(tiny_entry), prepare)


def refusal(entry, planned, layout):
    with pytest.raises(CannotLoadError) as raised:
        load_on_rank(entry, planned, layout)
    if joined().rank:
        raise RankLostError
    return str(raised.value)


def refusal_of_layers_out_of_order(entry, planned, layout):
    getitem = torch.nn.ModuleList.__getitem__  # with which the model takes the slice of its layers that it runs
    torch.nn.ModuleList.__getitem__ = lambda layers, index: list(getitem(layers, index))[::-1]
    return refusal(entry, planned, layout)


@pytest.mark.long
def test_what_cannot_be_sharded_is_refused_at_the_start(tmp_path):
    entry = tiny.build(tmp_path)
    assert "4 bits cannot be sharded" in on_ranks(str, entry, SHARDED, short_passes(entry, base_bits=4), load=refusal)
    assert "do not run in order" in on_ranks(str, entry, SHARDED, load=refusal_of_layers_out_of_order)
