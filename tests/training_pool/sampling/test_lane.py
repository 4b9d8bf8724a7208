"""How the embedded sampler works through one adapter's samplings."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support import tiny
from tests.support.replica import start_sampling
from tests.support.server import eventually
from tests.training_pool.test_joined_sampling import Bench, assert_same
from tests.training_pool.test_operations import STEP, cross_entropy
from tunery.engine.model import load_model
from tunery.engine.tokens import SamplingParams
from tunery.learner.decoding import batches
from tunery.learner.fast.network import FusedNetwork
from tunery.schemas import pool_operations as wire
from tunery.schemas.pool_tickets import Ticket
from tunery.training_pool import cache_room
from tunery.training_pool.residency import Residency
from tunery.training_pool.sampling import lane
from tunery.training_pool.turns import LEAD_SECONDS, OVERDUE_LEADS


@pytest.fixture(scope="module")
def model(tiny_entry):
    return replace(load_model(tiny_entry), end_ids=frozenset())


@pytest.fixture(autouse=True)
def cohorts_begin_at_once(monkeypatch):
    monkeypatch.setattr(lane, "DECODE_FOR_PREFILLS", 0)


@pytest.fixture
def bench(model, tmp_path, monkeypatch):
    return Bench(model, tmp_path, monkeypatch)


def turn(seed, max_tokens=8, count=1, **options):
    """Return a request like an episode's turn."""
    prompt = wire.Prompt(token_ids=[1, *range(2, 3 + seed % 50)], seed=seed, count=count, max_tokens=max_tokens)
    return wire.Sample(prompts=[prompt], max_tokens=100, **options)


def batch(count, max_tokens=4, **options):
    return wire.Sample(prompts=[wire.Prompt(token_ids=[1, 2], count=count)], max_tokens=max_tokens, seed=0, **options)


def at_passes(bench, actions):
    """Run each action just before the decoding pass of that number, from 1. Return the list of what they return."""
    results = []
    bench.passes.clear()
    bench.before_pass = lambda _: len(bench.passes) in actions and results.append(actions[len(bench.passes)]())
    return results


@pytest.mark.parametrize(
    ("architecture", "options", "most_cohorts"),
    [("llama", {}, 3), ("gemma3_text", {}, 3), ("lfm2", {"layer_types": ["conv", "full_attention"]}, 0)],
    ids=["fast path", "general path", "padded"],
)
def test_prompts_with_seeds_get_what_they_get_alone_whenever_they_arrive(
    tmp_path, monkeypatch, architecture, options, most_cohorts
):
    def advance(members):
        if arrivals:
            futures.extend(start_sampling(adapter, each) for each in arrivals.pop(0))
        batches.advance(members)

    model = replace(load_model(tiny.build(tmp_path / "model", architecture, **options)), end_ids=frozenset())
    bench = Bench(model, tmp_path, monkeypatch)
    adapter = bench.adapter("a")
    requests = [turn(0, 9), turn(1, 3, count=2), turn(2, 7), turn(3, 5, count=3), turn(4, temperature=0.5)]
    alone = [start_sampling(adapter, each).result() for each in requests]
    assert len({tuple(answer.token_ids) for answer in alone[3]}) == 3
    arrivals = [requests[1:3], [], requests[3:]]
    futures = []
    monkeypatch.setattr(lane, "advance", advance)
    first = start_sampling(adapter, requests[0]).result()
    for answers, expected in zip([first, *(each.result() for each in futures)], alone, strict=True):
        assert_same(answers, expected)
    assert [len(answers[0].token_ids) for answers in alone] == [9, 3, 7, 5, 8]
    assert max(map(len, bench.passes), default=0) == most_cohorts


def test_turns_that_arrive_together_are_one_cohort_and_all_cohorts_share_the_adapters_products(bench, monkeypatch):
    monkeypatch.setattr(FusedNetwork, "side_by_side", None)
    adapter = bench.adapter("a")
    later = at_passes(bench, {2: lambda: [start_sampling(adapter, turn(seed, 3)) for seed in range(32)]})
    start_sampling(adapter, turn(0, 7)).result()
    assert all(each.result() for each in later[0])
    assert bench.passes == [[1], [1], [1, 32], [1, 32], [1], [1]]


def test_batches_without_their_own_seeds_run_one_at_a_time_by_step_and_give_the_bytes_of_no_pool(bench):
    adapter = bench.adapter("a")
    waiting = [batch(2, step=3), batch(3, step=2), batch(4, step=2)]
    later = at_passes(bench, {1: lambda: [start_sampling(adapter, each) for each in waiting]})
    start_sampling(adapter, batch(1, step=2)).result()
    answers = [each.result() for each in later[0]][-1]
    assert bench.passes == [[1]] * 3 + [[3]] * 3 + [[4]] * 3 + [[2]] * 3
    sampling = SamplingParams(4, seed=0)
    expected = batches.sample(bench.pool.model, adapter.state.weights, [[1, 2]] * 4, sampling, may_round=True)
    assert [answer.logprobs for answer in answers] == [[token.sampled_logprob for token in row] for row in expected]


def test_a_sampling_keeps_its_weights_through_an_update_and_a_new_prefill_and_the_next_sees_the_update(
    model, tmp_path, monkeypatch
):
    monkeypatch.setattr(cache_room, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(lane, "HOLD_FOR_PREFILLS", 0)
    model = replace(model, planned=model.hardware.model_copy(update={"sampling_tokens": 100}))
    bench = Bench(model, tmp_path, monkeypatch)
    adapter, neighbour = bench.adapter("a"), bench.adapter("b")
    long = turn(0, 22, count=6)  # it takes two cohorts
    before = start_sampling(adapter, long).result()
    adapter.run(cross_entropy([1, 2]))

    def update():
        updating = threads.submit(adapter.run, STEP)
        eventually(lambda: bench.turns._waiting)
        return updating

    def want_the_room():
        futures = start_sampling(adapter, long), start_sampling(neighbour, batch(3))
        eventually(lambda: bench.pool.sampler._room._waiting)
        return futures

    with ThreadPoolExecutor(1) as threads:
        results = at_passes(bench, {1: update, 2: want_the_room})
        assert_same(start_sampling(adapter, long).result(), before)
    after = results[1][0].result()
    assert bench.passes[:6] == [[4]] * 2 + [[3]] * 3 + [[4]]
    assert [{answer.version for answer in answers} for answers in (before, after)] == [{0}, {1}]
    assert after[0].logprobs != before[0].logprobs
    assert_same(start_sampling(adapter, long).result(), after)


@pytest.mark.parametrize("names", ["a", "ab"], ids=["alone", "in a neighbour's passes"])
def test_an_adapter_learns_though_its_samplings_never_run_out(bench, names):
    def start_more(_):
        if not learning:
            learning.append(threads.submit(learn))
            eventually(lambda: any(not claim.steps for claim in bench.turns._waiting))
        if not learned_at:
            futures.extend(start_sampling(each, turn(len(futures), 3, count=32)) for each in samplers)
        if len(bench.passes) == 1:  # a neighbour that began late would have a backlog, and so another share of the time
            eventually(lambda: len(bench.turns._waiting) == len(samplers))

    def learn():
        with adapter.turn():
            learned_at.append(bench.now)

    samplers = list(map(bench.adapter, names))
    adapter = samplers[0]
    learning, learned_at, futures = [], [], []
    bench.before_pass = start_more
    with ThreadPoolExecutor(1) as threads:
        start_sampling(adapter, turn(0)).result()
    assert all(each.result() for each in futures)
    assert OVERDUE_LEADS * LEAD_SECONDS <= learned_at[0] < (OVERDUE_LEADS + 5) * LEAD_SECONDS


def test_a_tenant_with_many_samplings_gets_no_more_time_than_one_with_a_single_one(bench):
    shares = []
    bench.before_pass = lambda steps: any(len(step.ids_R) == 21 for step in steps) and shares.append(bench.meter.read())
    many, single = bench.adapter("many"), bench.adapter("single")
    with bench.turns.turn(Ticket("busy", "busy"), threading.Event()):
        with many.weights_lock:  # so that they all arrive before its run begins
            futures = [start_sampling(many, turn(seed % 5, 10, count=10, step=seed)) for seed in range(50)]
        eventually(lambda: bench.turns._waiting)
        futures.append(start_sampling(single, batch(21, 50)))
        eventually(lambda: len(bench.turns._waiting) == 2)
    assert all(each.result() for each in futures)
    last, _ = shares[-1]
    assert last["many"] <= last["single"] + LEAD_SECONDS + 0.26 < bench.meter.read()[0]["many"]


def test_an_adapter_whose_samplings_never_run_out_still_gives_up_its_memory_to_another(bench):
    def start_more(_):
        if not learning:
            learning.append(threads.submit(other.run, cross_entropy([1, 2])))
            eventually(lambda: bench.pool.residency.is_wanted)
        if not learning[0].done():
            futures.append(start_sampling(adapter, turn(len(futures), 3)))

    bench.pool = replace(bench.pool, residency=Residency(-1))  # room for one adapter at a time
    other, adapter = bench.adapter("a"), bench.adapter("b")
    learning, futures = [], []
    bench.before_pass = start_more
    with ThreadPoolExecutor(1) as threads:
        start_sampling(adapter, turn(0)).result()
    assert learning[0].result().loss > 0
    assert all(each.result() for each in futures)
