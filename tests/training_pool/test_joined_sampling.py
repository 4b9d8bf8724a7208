"""Several adapters' samplings in one pass, and the room that their KV caches share."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from tests.support import tiny
from tests.support.replica import start_sampling
from tests.support.server import eventually
from tunery.engine.model import load_model
from tunery.engine.tokens import SamplingParams
from tunery.learner import products
from tunery.learner.decoding import batches, fused
from tunery.learner.network import NO_LORA
from tunery.learner.paths import network_for
from tunery.schemas import pool_operations as wire
from tunery.schemas.pool_tickets import Ticket
from tunery.training_pool import cache_room
from tunery.training_pool.cache_room import CacheRoom
from tunery.training_pool.embedded_sampler import EmbeddedSampler
from tunery.training_pool.meter import Account, Meter
from tunery.training_pool.operations import Adapter, Pool
from tunery.training_pool.sampling import lane
from tunery.training_pool.turns import LEAD_SECONDS, AbandonedError, Turns


class Bench:
    """A pool whose clock advances by a millisecond for each row in a pass, and which notes each pass's batches."""

    def __init__(self, model, folder, monkeypatch):
        self.now = 0.0
        self.passes = []
        self.before_pass = lambda steps: None
        self.meter = Meter(lambda: self.now)
        self.turns = Turns(self.meter, lambda: self.now)
        self.pool = Pool(model, EmbeddedSampler(model), self.meter, self.turns)
        self._folder = folder
        monkeypatch.setattr(batches, "run_steps", self._run_steps)

    def adapter(self, name, **options):
        adapter = Adapter(self.pool, Ticket(name, name), self._folder / name)
        adapter.run(wire.Create(**{"rank": 4, "alpha": 8, "seed": 0} | options))
        generator = torch.Generator().manual_seed(ord(name[0]))
        for weight in adapter.state.weights.tensors:
            weight.data = torch.randn(weight.shape, generator=generator) * 0.1
        return adapter

    def together(self, requests):
        """Start each adapter's request, in order, while the model is busy. Return each one's answers or error."""
        eventually(lambda: self.turns.is_idle and not self.pool.sampler._room._holders)
        with ThreadPoolExecutor(len(requests)) as threads, self.turns.turn(Ticket("busy", "busy"), threading.Event()):
            running = []
            for adapter, request in requests.items():
                running.append(threads.submit(start_sampling, adapter, request))
                eventually(lambda: self._count_waiting() == len(running))
        results = [each.result().exception() or each.result().result() for each in running]
        for adapter in requests:
            self.pool.sampler.forget(adapter)  # this waits until its thread has let go of the turn and the room
        return results

    def _count_waiting(self):
        room = self.pool.sampler._room
        with room._changed:  # even a batch that enters at once is on the room's list for a moment
            return len(self.turns._waiting) + len(room._waiting)

    def _run_steps(self, steps):
        self.passes.append([len(step.ids_R) for step in steps])
        self.now += sum(self.passes[-1]) / 1000
        self.before_pass(steps)
        return fused.run_steps(steps)


@pytest.fixture(scope="module")
def model(tiny_entry):
    return replace(load_model(tiny_entry), end_ids=frozenset())


@pytest.fixture
def bench(model, tmp_path, monkeypatch):
    return Bench(model, tmp_path, monkeypatch)


def request(*counts, max_tokens=8, schema=None, **options):
    prompts = [
        wire.Prompt(token_ids=[1, 2, *range(3, 4 + place)], count=count, schema_index=0 if schema else None)
        for place, count in enumerate(counts)
    ]
    return wire.Sample(prompts=prompts, schemas=[schema] if schema else [], max_tokens=max_tokens, seed=5, **options)


def assert_same(answers, expected):
    assert [answer.token_ids for answer in answers] == [answer.token_ids for answer in expected]
    for answer, other in zip(answers, expected, strict=True):
        assert answer.logprobs == pytest.approx(other.logprobs, abs=1e-4)


def test_adapters_that_share_passes_each_get_what_they_get_alone(model, tmp_path, monkeypatch):
    bench = Bench(replace(model, end_ids=load_model(model.entry).end_ids | set(range(100, 115))), tmp_path, monkeypatch)
    requests = {
        bench.adapter("a"): request(3, 2),
        bench.adapter("b", rank=1, layers="mlp"): request(2, max_tokens=12, temperature=0),
        bench.adapter("c", rank=7): request(2, schema={"type": "array", "minItems": 9}, temperature=0.7),
    }
    alone = [start_sampling(adapter, each).result() for adapter, each in requests.items()]
    # The adapter with a schema first takes a turn to compile it, and so joins in once the others have begun.
    bench.passes.clear()
    bench.before_pass = lambda _: bench.passes[1:] or eventually(lambda: len(bench.turns._waiting) == 2)
    for answers, expected in zip(bench.together(requests), alone, strict=True):
        assert_same(answers, expected)
    assert max(map(len, bench.passes)) == 3


def test_each_adapter_pays_for_its_rows_of_a_shared_pass(bench):
    bench.together({bench.adapter("a"): request(6), bench.adapter("b"): request(2, max_tokens=4)})
    assert bench.passes == [[6, 2]] * 3 + [[6]] * 4
    shares, busy = bench.meter.read()
    assert [shares["a"], shares["b"], busy] == pytest.approx([0.042, 0.006, 0.048])


def test_a_batch_of_short_rows_does_not_pay_for_a_neighbours_long_ones(bench, monkeypatch):
    monkeypatch.setattr(lane, "SHORT_ROW_TOKENS", 1)
    long = wire.Sample(prompts=[wire.Prompt(token_ids=[1] * 100)], max_tokens=8)
    bench.together({bench.adapter("a"): request(6), bench.adapter("b"): request(2), bench.adapter("long"): long})
    assert set(map(tuple, bench.passes)) == {(6, 2), (1,)}


@pytest.mark.parametrize("place", [0, 1], ids=["holding the turn", "joining in"])
@pytest.mark.parametrize(
    ("fault", "error"), [("nan", FloatingPointError), ("memory", MemoryError), ("abandoned", AbandonedError)]
)
def test_one_adapters_fault_in_a_shared_pass_touches_no_other(bench, fault, error, place):
    healthy = bench.adapter("a")
    faulty = bench.adapter("b")
    expected = start_sampling(healthy, request(2)).result()
    bench.passes.clear()

    def stage(steps):
        for step in steps:
            if len(step.ids_R) == 3 and len(bench.passes) > 2:
                if fault == "memory":
                    raise MemoryError
                step.adapter[0][0].down_IA.fill_(torch.nan) if fault == "nan" else faulty.abandoned.set()

    bench.before_pass = stage
    requests = [(healthy, request(2))]
    requests.insert(place, (faulty, request(3)))
    results = bench.together(dict(requests))
    assert isinstance(results.pop(place), error)
    assert_same(results[0], expected)
    assert len(bench.passes[2]) == 2
    assert bench.turns.is_idle
    assert not bench.pool.sampler._room._holders


def test_a_huge_batch_takes_no_more_time_than_a_small_neighbour(bench):
    shares = []
    bench.before_pass = lambda steps: any(len(step.ids_R) == 20 for step in steps) and shares.append(bench.meter.read())
    bench.together({bench.adapter("huge"): request(200, max_tokens=30), bench.adapter("s"): request(20, max_tokens=50)})
    last, _ = shares[-1]
    # The huge batch may get a lead ahead, and then end the step that it is in.
    assert last["huge"] <= last["s"] + LEAD_SECONDS + 0.21 < bench.meter.read()[0]["huge"]


@pytest.mark.skipif(not products.bfloat16_is_fast(), reason="this CPU is slow at bfloat16")
def test_a_pool_that_rounds_says_so_and_keeps_greedy_answers_out_of_rounded_passes(tiny_entry, tmp_path, monkeypatch):
    monkeypatch.setattr(products, "LARGE_WEIGHT", 0)
    bench = Bench(replace(load_model(tiny_entry), end_ids=frozenset()), tmp_path, monkeypatch)
    assert not bench.pool.sampler.is_exact
    bench.together({bench.adapter(name): request(rows, temperature=rows - 1) for rows, name in enumerate("abc", 1)})
    assert set(map(tuple, bench.passes)) == {(1,), (2, 3)}


def test_a_long_batch_makes_room_for_a_small_neighbour_and_then_goes_on(model, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_room, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(lane, "HOLD_FOR_PREFILLS", 0)
    model = replace(model, planned=model.hardware.model_copy(update={"sampling_tokens": 100}))
    bench = Bench(model, tmp_path, monkeypatch)
    requests = {bench.adapter("long"): request(4, max_tokens=22), bench.adapter("short"): request(2)}
    alone = [start_sampling(adapter, each).result() for adapter, each in requests.items()]
    bench.passes.clear()
    for answers, expected in zip(bench.together(requests), alone, strict=True):
        assert_same(answers, expected)
    assert bench.passes == [[4]] + [[2]] * 7 + [[4]] * 19


@pytest.mark.parametrize("architecture", ["llama", "lfm2"], ids=["fused", "padded"])
def test_a_batch_that_drops_its_cache_gives_the_same_answers(tmp_path, architecture):
    options = {"layer_types": ["conv", "full_attention"]} if architecture == "lfm2" else {}
    model = replace(load_model(tiny.build(tmp_path, architecture, **options)), end_ids=frozenset(range(0, 259, 9)))
    assert network_for(model).shares_prefixes == (architecture == "llama")
    arguments = (model, NO_LORA, [[1, 2]] * 4 + [[3]] * 3, SamplingParams(12, seed=0))
    (batch,) = batches.in_batches(*arguments)
    while not batch.is_done:
        batches.advance([batch])
        batches.advance([] if batch.is_done else [batch])
        batch.drop_cache()
    ids = [[[token.id for token in row] for row in answers] for answers in (batch.result(), batches.sample(*arguments))]
    assert ids[0] == ids[1]
    assert len(set(map(len, ids[0]))) > 1


def test_a_batch_that_has_waited_long_is_overtaken_only_by_those_that_fit_beside_it(monkeypatch):
    monkeypatch.setattr(cache_room, "PATIENCE_SECONDS", 0)
    room = CacheRoom(100)
    entered = []
    abandoned = threading.Event()

    def enter(tokens, abandoned):
        with room.holding(tokens, abandoned):
            entered.append(tokens)

    with ThreadPoolExecutor(3) as threads, room.holding(50, threading.Event()) as reservation:
        for count, (tokens, event) in enumerate([(80, threading.Event()), (30, threading.Event()), (99, abandoned)], 1):
            last = threads.submit(enter, tokens, event)
            eventually(lambda count=count: len(room._waiting) == count)
        enter(20, threading.Event())
        assert not reservation.is_wanted()
        abandoned.set()
        assert isinstance(last.exception(), AbandonedError)
    assert entered == [20, 80, 30]


class OneStep:
    def __init__(self, order):
        self._order = order
        self.accounts = {Account("any", 0): 1}

    def is_over(self):
        return True

    def next_step(self, others):
        return dict.fromkeys([self, *others], 1)

    def take_step(self, members):
        self._order.append(f"{len(members)} sample")


def test_samplings_go_together_once_they_are_half_of_the_work_so_that_learning_is_left_for_their_grading():
    turns = Turns(Meter(), lambda: 0)
    order = []

    def run(name, kind):
        if kind == "sample":
            return turns.take_steps(Ticket(name, name), threading.Event(), OneStep(order))
        with turns.turn(Ticket(name, name), threading.Event(), is_brief=kind == "update"):
            return order.append(kind)

    kinds = ["learn"] * 4 + ["sample"] * 2 + ["update"]
    with ThreadPoolExecutor(len(kinds)) as threads, turns.turn(Ticket("busy", "busy"), threading.Event()):
        for count, kind in enumerate(kinds, 1):
            threads.submit(run, str(count), kind)
            eventually(lambda count=count: len(turns._waiting) == count)
    assert order == ["update", "learn", "learn", "2 sample", "learn", "learn"]
