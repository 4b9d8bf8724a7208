"""Versions of an adapter in flight while vLLM is slow, refuses or is lost. `test_leader.py` runs the real vLLM."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.replica import start_sampling
from tests.support.server import eventually
from tests.training_pool.test_operations import STEP, cross_entropy
from tunery.engine.model import load_model
from tunery.engine.replica.vllm_turns import VllmLimits
from tunery.schemas import pool_operations as wire
from tunery.schemas.pool_tickets import Ticket
from tunery.training_pool.disk_share import PUBLISHED_VERSIONS
from tunery.training_pool.meter import Meter
from tunery.training_pool.operations import Adapter, Pool
from tunery.training_pool.turns import AbandonedError, Turns
from tunery.training_pool.vllm import sampler as sampler_module
from tunery.training_pool.vllm import versions
from tunery.training_pool.vllm.relay import DiskLimits
from tunery.training_pool.vllm.sampler import VllmSampler
from tunery.training_pool.vllm.servers import RequestFailedError


def request(count=2, **options):
    return wire.Sample(prompts=[wire.Prompt(token_ids=[5, 6], count=count)], max_tokens=4, **options)


def update(adapter):
    adapter.run(cross_entropy([5, 6, 7]))
    adapter.run(STEP)


@pytest.fixture
def start_job(tiny_entry, tmp_path):
    """Return a function that gives a sole job's adapter and its sampler."""
    samplers = []

    def start(node, sequences=8, slots=1, max_versions=1):
        model, meter, stopping = load_model(tiny_entry), Meter(), threading.Event()
        limits = VllmLimits(sequences, 0, 0, 0, 0, 0, slots)
        sampler = VllmSampler(node.servers, limits, max_versions, model, meter, tmp_path / "published", stopping)
        samplers.append(sampler)
        adapter = Adapter(Pool(model, sampler, meter, Turns(meter)), Ticket("job", "tenant"), tmp_path / "job")
        adapter.run(wire.Create(rank=4, alpha=8, seed=0))
        return adapter, sampler

    yield start
    for sampler in samplers:
        sampler.close()


@pytest.mark.parametrize("slots", [1, 2, 3])
def test_versions_beyond_the_slots_wait_and_each_is_loaded_once_and_removed(start_node, start_job, tmp_path, slots):
    node = start_node()
    (vllm,) = node.vllms
    vllm.lets_pass = lambda body: False
    adapter, sampler = start_job(node, sequences=100, slots=slots, max_versions=4)
    samplings = []
    for _ in range(4):
        samplings += [start_sampling(adapter, request()) for _ in range(2)]
        update(adapter)
    names = [f"job-{version}" for version in range(4)]
    for version, name in enumerate(names):
        expected = sorted(names[version : version + slots] * 4)
        eventually(lambda expected=expected: sorted(body["model"] for body in list(vllm.held)) == expected)
        vllm.lets_pass = lambda body, name=name: body["model"] == name
        for sampling in samplings[2 * version : 2 * version + 2]:
            assert [answer.version for answer in sampling.result(60)] == [version] * 2
    assert sorted(load["lora_name"] for load in vllm.loads) == names
    eventually(lambda: node.names() == [each.name for each in (tmp_path / "published").iterdir()] == ["job-3"])
    assert vllm.loaded == {"job-3"}
    sampler.forget(adapter)
    assert not (vllm.loaded or node.names() or list((tmp_path / "published").iterdir()))


def test_a_version_that_the_disk_has_no_room_for_waits_and_can_be_abandoned(start_node, start_job):
    node = start_node()
    (vllm,) = node.vllms
    vllm.lets_pass = lambda body: False
    adapter, _ = start_job(node, max_versions=1)
    first = start_sampling(adapter, request())
    update(adapter)
    abandoned = threading.Event()
    abandoned.set()
    with pytest.raises(AbandonedError):
        start_sampling(adapter, request(), abandoned)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(start_sampling, adapter, request())
        update(adapter)  # the learner is not held up
        vllm.lets_pass = lambda body: True
        assert {answer.version for answer in first.result(60)} == {0}
        assert {answer.version for answer in waiting.result(60).result(60)} == {2}


def test_the_servers_limits_add_up_and_the_earliest_step_goes_first(start_node, start_job):
    node = start_node(2)
    for vllm in node.vllms:
        vllm.lets_pass = lambda body: False
    adapter, _ = start_job(node, sequences=3)
    samplings = [
        start_sampling(adapter, request(9, step=2, seed=100)),
        start_sampling(adapter, request(step=1, seed=0)),
    ]
    eventually(lambda: [len(vllm.held) for vllm in node.vllms] == [3, 3])
    for vllm in node.vllms:
        vllm.lets_pass = lambda body: body["seed"] in (100, 0, 1)
    assert len(samplings[1].result(60)) == 2 and not samplings[0].done()
    for vllm in node.vllms:
        vllm.lets_pass = lambda body: True
    assert len(samplings[0].result(60)) == 9
    assert sorted(body["seed"] for vllm in node.vllms for body in vllm.answered) == [0, 1, *range(100, 109)]


def test_each_answer_is_handed_over_as_it_ends(start_node, start_replica, tiny_entry, tmp_path):
    node = start_node()
    node.vllms[0].lets_pass = lambda body: body["max_tokens"] == 2
    limits = VllmLimits(8, 0, 0, 0, 0, 0, 1)
    replica = start_replica(
        load_model(tiny_entry),
        sampler=lambda model, meter: VllmSampler(node.servers, limits, 1, model, meter, tmp_path, threading.Event()),
    )
    client = replica.adapter("job")
    prompts = [wire.Prompt(token_ids=[5]), wire.Prompt(token_ids=[6], max_tokens=2, count=2)]
    slow, *quick = client.sample(wire.Sample(prompts=prompts, max_tokens=4, temperature=0))
    assert client.result(quick[0]) == client.result(quick[1]) and not slow.done()
    node.vllms[0].lets_pass = lambda body: True
    client.result(slow)
    assert len(node.vllms[0].answered) == 2  # greedy answers to one prompt are sampled once
    replica.pool.sampler.close()


@pytest.mark.parametrize("abort_seconds", [0, 3600])
def test_abandoning_aborts_requests_on_another_node_whose_files_then_stay_a_while(
    start_node, start_job, monkeypatch, abort_seconds
):
    monkeypatch.setattr(versions, "ABORT_SECONDS", abort_seconds)
    node = start_node()
    (vllm,) = node.vllms
    vllm.lets_pass = lambda body: False
    adapter, sampler = start_job(node)
    abandoned = threading.Event()
    sampling = start_sampling(adapter, request(), abandoned)
    eventually(lambda: len(vllm.held) == 2)
    abandoned.set()
    assert isinstance(sampling.exception(60), AbandonedError)
    eventually(lambda: not vllm.held)
    sampler.forget(adapter)
    assert not vllm.loaded
    eventually(lambda: node.names() == (["job-0"] if abort_seconds else []))


def test_the_files_that_stay_for_aborted_requests_count_against_the_adapters_share_of_the_disk(
    start_node, start_job, monkeypatch, tmp_path
):
    monkeypatch.setattr(versions, "ABORT_SECONDS", 3600)
    node = start_node()
    (vllm,) = node.vllms
    vllm.lets_pass = lambda body: False
    adapter, _ = start_job(node, max_versions=PUBLISHED_VERSIONS)
    for _ in range(PUBLISHED_VERSIONS):
        abandoned = threading.Event()
        sampling = start_sampling(adapter, request(1), abandoned)
        eventually(lambda: vllm.held)
        abandoned.set()
        assert isinstance(sampling.exception(60), AbandonedError)
        eventually(lambda: not vllm.held)
        update(adapter)
    eventually(lambda: vllm.loaded == {f"job-{PUBLISHED_VERSIONS - 1}"})
    with pytest.raises(AbandonedError):  # which only a sampling that has to wait notices as it starts
        start_sampling(adapter, request(1), abandoned)
    assert len(list((tmp_path / "published").iterdir())) == PUBLISHED_VERSIONS


def test_a_refused_load_fails_one_sampling_and_the_next_tries_again(start_node, start_job):
    node = start_node()
    node.vllms[0].loads_to_refuse = 1
    adapter, _ = start_job(node)
    assert isinstance(start_sampling(adapter, request(1)).exception(60), RequestFailedError)
    assert len(start_sampling(adapter, request()).result(60)) == 2


def test_a_node_with_no_room_fails_the_sampling_and_keeps_nothing(start_node, start_job):
    node = start_node(limits=DiskLimits(2**20, 4000))
    adapter, sampler = start_job(node)
    assert isinstance(start_sampling(adapter, request()).exception(60), RequestFailedError)
    sampler.forget(adapter)
    assert not node.names()


def test_a_server_that_is_lost_while_idle_is_reported(start_node, start_job, monkeypatch):
    monkeypatch.setattr(sampler_module, "WATCH_SECONDS", 0.01)
    node = start_node(2)
    _, sampler = start_job(node)
    losses = queue.Queue()
    sampler.watch(losses.put)
    node.vllms[1].is_healthy = False
    assert isinstance(losses.get(timeout=60), ConnectionError)
