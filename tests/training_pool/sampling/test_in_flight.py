"""Samplings beside each other and beside an adapter's operations, through a pool's server and a runner's client."""

import queue
import threading
import weakref
from dataclasses import replace

import httpx
import pytest
import torch

from tests.support.server import eventually
from tests.training_pool.test_operations import STEP, cross_entropy
from tunery.engine.model import load_model
from tunery.learner.decoding import batches
from tunery.memory.budget import DoesNotFitError
from tunery.runner.pool_client import PoolAbandonedError, PoolOutOfMemoryError
from tunery.schemas import pool_operations as wire
from tunery.schemas.base import InvalidInputError
from tunery.schemas.pool_tickets import Ticket
from tunery.training_pool import turns

ENDLESS = 10**5
ANSWER = wire.Answer(token_ids=[1], logprobs=[0], finish_reason="stop")


class StagedSampler:
    """A sampler whose samplings end only when a test ends them."""

    is_exact = True
    batch_tokens = 1000

    def __init__(self, *_):
        self.started = queue.Queue()

    def start(self, adapter, sampling):
        self.started.put(sampling)

    def forget(self, adapter):
        pass

    def next(self):
        return self.started.get(timeout=60)


def finish(sampling):
    for row in range(len(sampling.rows)):
        sampling.answer(row, ANSWER)
    sampling.end(None)


def request(*limits, step=0):
    prompts = [wire.Prompt(token_ids=[1, 2], seed=seed, max_tokens=limit) for seed, limit in enumerate(limits)]
    return wire.Sample(prompts=prompts, max_tokens=ENDLESS, step=step)


def http_client(replica, name):
    return httpx.Client(base_url=replica.url, headers={"Authorization": f"Bearer {replica.token(name)}"}, timeout=60)


@pytest.fixture(scope="module")
def model(tiny_entry):
    """A model that never ends an answer by itself, with room for several that are endless."""
    entry = tiny_entry.model_copy(update={"context_length": 10**6})
    sizes = entry.hardware.model_copy(update={"sampling_tokens": 10**6})
    return replace(load_model(entry, sizes), end_ids=frozenset())


@pytest.fixture
def replica(start_replica, model, monkeypatch):
    monkeypatch.setattr(turns, "LEAD_SECONDS", 0.01)
    return start_replica(model)


@pytest.fixture
def staged(start_replica, model):
    return start_replica(model, sampler=StagedSampler)


def test_an_endless_row_holds_up_no_other_row_no_later_sampling_and_no_learning(replica):
    client = replica.adapter("a")
    endless, short = client.sample(request(ENDLESS, 3))
    assert len(short.result().token_ids) == 3
    assert len(client.sample(request(5))[0].result().token_ids) == 5
    assert client.forward_backward(cross_entropy([1, 2])).loss > 0
    assert client.optim_step(STEP).version == 1
    waiting = client.sample(request(2))[0]
    assert not endless.done()
    client.abandon()
    assert [type(row.exception(0)) for row in (endless, waiting)] == [PoolAbandonedError] * 2
    assert replica.pool.turns.is_idle and not replica.pool.sampler._room._holders
    assert client.sample(request(2))[0].result().version == 1


def test_the_time_of_samplings_for_later_steps_is_not_saved_whether_they_have_ended_or_not(replica, tmp_path):
    def saved_seconds(step):
        client.save(tmp_path / "saved", step=step)
        return replica.reports[-1].shares["a"].saved_seconds

    client = replica.adapter("a")
    client.sample(request(4, step=1))[0].result()
    client.forward_backward(cross_entropy([1, 2]))
    client.sample(request(4, step=2))[0].result()
    client.sample(request(ENDLESS, 4, step=3))[1].result()
    at_first = saved_seconds(1)
    client.abandon()
    first, second, third = map(client.pop_sampling_seconds, (1, 2, 3))
    assert min(first, second, third) > 0 == client.pop_sampling_seconds(1)
    assert at_first == pytest.approx(client.pop_seconds("forward_backward") + first)
    assert saved_seconds(2) == pytest.approx(at_first + second) == saved_seconds(1)
    assert saved_seconds(None) == pytest.approx(at_first + second + third) == client.seconds


def test_a_repeated_request_does_no_harm_and_a_lost_reply_loses_no_answer(staged):
    staged.adapter("a")
    sampler = staged.pool.sampler
    http = http_client(staged, "a")
    body = request(1).model_dump_json()
    assert [http.put(f"/samplings/{n}", content=body).status_code for n in (1, 1, 3, 2, 1)] == [200, 200, 409, 200, 200]
    first, second = sampler.next(), sampler.next()
    finish(first)
    lost = http.get("/answers/1").json()
    http.delete("/samplings/1")
    assert not second.abandoned.is_set()
    finish(second)
    assert http.get("/answers/1").json() == lost
    replies = [lost, http.get("/answers/2").json()]
    assert [[row["sampling"] for row in reply["answers"]] for reply in replies] == [[1], [2]]
    assert [http.get(f"/answers/{n}").status_code for n in (1, 4)] == [409, 409]
    assert sampler.started.empty()


def test_the_pool_refuses_more_than_may_be_in_flight(staged, monkeypatch):
    def put(number, *limits):
        return http.put(f"/samplings/{number}", content=request(*limits).model_dump_json()).status_code

    monkeypatch.setattr(wire, "MAX_ROWS_IN_FLIGHT", 3)
    staged.adapter("a")
    http = http_client(staged, "a")
    assert [put(1, 1, 1), put(2, 1, 1)] == [200, 200]
    first = staged.pool.sampler.next()
    replies = (http.get(f"/answers/{number}").json() for number in range(1, 1000))
    assert "in flight" in next(reply for reply in replies if reply["ended"])["ended"][0]["failure"]["message"]
    assert [put(3, 1), put(4, 1)] == [200, 409]
    finish(first)
    finish(staged.pool.sampler.next())
    assert put(4, 1) == 409  # their answers still take room
    next(replies)
    monkeypatch.setattr(wire, "MAX_OPERATION_BYTES", 10)
    assert put(4, 1) == 409


def test_a_client_queues_what_the_pool_has_no_room_for_and_sends_the_earliest_step_first(staged, monkeypatch):
    monkeypatch.setattr(wire, "MAX_ROWS_IN_FLIGHT", 2)
    client = staged.adapter("a")
    sampler = staged.pool.sampler
    rows = client.sample(request(1, 1, step=5))
    running = sampler.next()
    threads = threading.active_count()
    for step in [7] * 100 + [6]:
        rows += client.sample(request(1, 1, step=step))
    assert threading.active_count() < threads + 10
    finish(running)
    running = sampler.next()
    assert running.request.step == 6
    abandoning = threading.Thread(target=client.abandon_samplings)
    abandoning.start()
    assert running.abandoned.wait(60) and abandoning.is_alive()
    finish(running)
    abandoning.join()
    assert [type(row.exception(0)) for row in rows] == [type(None)] * 2 + [PoolAbandonedError] * 200 + [type(None)] * 2


def test_a_client_that_loses_requests_and_replies_gets_each_answer_once(replica, monkeypatch):
    def unreliable(http, method, path, **options):
        response = send(http, method, path, **options)
        if (method, path) not in repeated and path.endswith("/1"):
            repeated.add((method, path))
            raise httpx.ReadError("The reply was lost.")
        return response

    client = replica.adapter("a")
    repeated = set()
    send = httpx.Client.request
    monkeypatch.setattr(httpx.Client, "request", unreliable)
    rows = client.sample(request(1, 2)) + client.sample(request(3))
    assert [len(row.result().token_ids) for row in rows] == [1, 2, 3]
    assert repeated == {("PUT", "/samplings/1"), ("GET", "/answers/1")}


def test_dropping_an_adapter_ends_its_samplings_and_frees_all_that_they_held(replica):
    client = replica.adapter("a")
    endless, short = client.sample(request(ENDLESS, 1))
    short.result()
    thread = replica.adapters.caller(Ticket("a", "a")).thread
    replica.adapters.drop(["a"])
    assert isinstance(endless.exception(), httpx.HTTPStatusError | PoolAbandonedError)
    thread.shutdown()
    pool = replica.pool
    assert pool.turns.is_idle
    assert not (pool.sampler._lanes or pool.sampler._room._holders or pool.residency._in_memory or pool.meter.read()[0])
    assert isinstance(client.sample(request(1))[0].exception(), httpx.HTTPStatusError)


def test_an_adapter_is_moved_out_only_once_its_samplings_have_ended(replica):
    client = replica.adapter("a")
    adapter = replica.adapters.caller(Ticket("a", "a")).adapter
    client.sample(request(ENDLESS, 1))[1].result()
    adapter.move_out()
    assert adapter.state.tensors()[0].numel()
    client.abandon()
    eventually(lambda: replica.adapters.move_out_idle(0) or not adapter.state.tensors()[0].numel())
    assert client.sample(request(1))[0].result().token_ids


def test_a_sampling_that_is_refused_fails_alone(replica):
    with pytest.raises(InvalidInputError, match="has not been created"):
        replica.connect("new").sample(request(1))[0].result()
    client = replica.adapter("a")
    bad_schema = wire.Prompt(token_ids=[1], schema_index=0, seed=0)
    requests = [
        wire.Sample(prompts=[wire.Prompt(token_ids=[100_000])], max_tokens=1),
        wire.Sample(prompts=[wire.Prompt(token_ids=[1])], max_tokens=10**6),
        wire.Sample(prompts=[bad_schema], schemas=[{"$ref": "#/nowhere"}], max_tokens=1),
        wire.Sample(prompts=[wire.Prompt(token_ids=[1], max_tokens=2)], max_tokens=10**6),
    ]
    errors = [type(row.exception()) for row in [client.sample(each)[0] for each in requests]]
    assert errors == [InvalidInputError, DoesNotFitError, InvalidInputError, type(None)]


def test_a_temperature_that_would_draw_a_token_beyond_the_vocabulary_is_refused(replica):
    held = wire.Prompt(token_ids=[1], schema_index=0)
    valid = wire.Sample(prompts=[held], schemas=[{"type": "object"}], max_tokens=1)
    (row,) = replica.adapter("a").sample(valid.model_copy(update={"temperature": 1e300}))
    with pytest.raises(InvalidInputError, match="temperature"):
        row.result()


def test_a_sampling_that_runs_out_of_memory_has_freed_its_tensors_and_keeps_its_earlier_answers(replica, monkeypatch):
    held = []

    def exhaust(steps):
        cycle = [torch.ones(8)]
        cycle.append(cycle)
        held.extend([weakref.ref(cycle[0]), weakref.ref(steps[0].adapter[0][0].down_IA)])
        raise torch.OutOfMemoryError

    client = replica.adapter("a")
    with monkeypatch.context() as patch:
        patch.setattr(batches, "run_steps", exhaust)
        ended, failed = client.sample(request(1, 2))
        assert isinstance(failed.exception(), PoolOutOfMemoryError) and ended.result().token_ids
    assert [each() for each in held] == [None, None]
    assert client.sample(request(2))[0].result().token_ids
