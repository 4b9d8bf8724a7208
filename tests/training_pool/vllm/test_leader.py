"""A job's samplers on GPUs of their own, with real vLLM servers, for each of which a CPU process stands."""

import queue
import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx
import psutil
import pytest
from torch.distributed import HashStore, TCPStore

from tests.support import tiny
from tests.support.server import eventually
from tests.support.vllm_pool import follows, kill_with_workers, sample, sole_spec, vllm_processes, vllm_replica
from tests.training_pool.test_operations import cross_entropy
from tunery.engine.replica.processes import kill_tree
from tunery.schemas import pool_operations as wire
from tunery.schemas.pool_layouts import PoolLayout
from tunery.training_pool.vllm.node import serve_samplers
from tunery.training_pool.vllm.process import NotStartedError

OTHER_NODE = """
import sys
from torch.distributed import TCPStore
from tunery.schemas.attempts import TrainingPoolSpec
from tunery.schemas.pool_layouts import PoolLayout
from tunery.training_pool.vllm.node import serve_samplers

spec, layout, port = sys.argv[1:]
store = TCPStore("127.0.0.1", int(port))
spec = TrainingPoolSpec.model_validate_json(spec)
serve_samplers(spec, PoolLayout.model_validate_json(layout), 1, store, "127.0.0.1")
"""
GROUPS = wire.Sample(
    prompts=[wire.Prompt(token_ids=list(range(first, first + 40)), count=4) for first in range(6)], max_tokens=6, seed=0
)


@pytest.fixture(autouse=True)
def _in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextmanager
def other_node(spec, layout, store, folder):
    folder.mkdir()
    command = [sys.executable, "-c", OTHER_NODE, spec.model_dump_json(), layout.model_dump_json(), str(store.port)]
    with (folder / "log").open("w") as log:
        process = psutil.Popen(command, cwd=folder, stderr=log, stdout=subprocess.DEVNULL)
    try:
        yield process
    finally:
        kill_tree(process)


@contextmanager
def suspended(processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def update(client):
    client.forward_backward(cross_entropy([5, 6, 7, 8]))
    client.optim_step(wire.OptimStep(learning_rate=0.05))


def names_in(folder):
    return sorted(each.name for each in folder.iterdir())


def adapters_on(vllm):
    """Return the adapters that a vLLM process has loaded, as it lists them itself."""
    port = vllm.cmdline()[vllm.cmdline().index("--port") + 1]
    headers = {"Authorization": f"Bearer {vllm.environ()['VLLM_API_KEY']}"}
    models = httpx.get(f"http://127.0.0.1:{port}/v1/models", headers=headers, timeout=60).json()["data"]
    return sorted(model["id"] for model in models if model["id"] != "base")


@pytest.mark.long
@pytest.mark.timeout(1500)
def test_servers_on_two_nodes_sample_two_versions_at_once_and_a_lost_one_is_noticed(tmp_path):
    entry = tiny.build(tmp_path / "model", head_size=32)
    spec = sole_spec(entry, max_staleness=1)
    layout = PoolLayout(nodes=2, per_node=2, learner_ranks=1, sampler_replicas=3)
    store = TCPStore("127.0.0.1", 0, is_master=True)
    published, relayed = tmp_path / "published", tmp_path / "node" / "relayed-1"
    losses = queue.Queue()
    with (
        other_node(spec, layout, store, tmp_path / "node") as node,
        vllm_replica(spec, layout, tmp_path / "replica", store, on_lost=losses.put) as replica,
    ):
        vllms = vllm_processes(entry)
        assert sorted(vllm.parent() == node for vllm in vllms) == [False, True, True]
        start = tiny.save_adapter(entry, tmp_path / "start")
        job, first_weights = replica.adapter("job", start), replica.adapter("first", start)

        # No server can answer until both samplings have started, so the two versions are in flight together.
        with suspended(vllms):
            older = job.sample(GROUPS)
            eventually(lambda: (published / "job-0").exists())
            update(job)
            newer = job.sample(GROUPS)
            eventually(lambda: (published / "job-1").exists())
            assert not any(row.done() for row in older + newer)
        older, newer = ([job.result(row) for row in rows] for rows in (older, newer))
        assert ({answer.version for answer in older}, {answer.version for answer in newer}) == ({0}, {1})
        assert all(follows(first_weights, GROUPS, older)) and not any(follows(job, GROUPS, older))
        assert all(follows(job, GROUPS, newer)) and not any(follows(first_weights, GROUPS, newer))

        # Every server took part, and only the latest version stays.
        eventually(lambda: names_in(published) == names_in(relayed) == ["job-1"])
        sample(job, GROUPS)
        assert [adapters_on(vllm) for vllm in vllms] == [["job-1"]] * 3

        # A prompt with a seed of its own gets the same answers in any company, on whichever server.
        seeded = wire.Prompt(token_ids=[5, 6, 7], count=3, seed=7, max_tokens=4)
        alone = sample(job, wire.Sample(prompts=[seeded], max_tokens=6))
        in_company = sample(job, GROUPS.model_copy(update={"prompts": [*GROUPS.prompts, seeded]}))[-3:]
        assert [answer.token_ids for answer in alone] == [answer.token_ids for answer in in_company]
        assert len({tuple(answer.token_ids) for answer in alone}) == 3
        assert max(len(answer.token_ids) for answer in alone) == 4

        report = replica.adapters.report()
        assert sum(share.seconds for share in report.shares.values()) == pytest.approx(report.busy_seconds)
        replica.adapters.drop(["job"])
        eventually(lambda: names_in(published) == names_in(relayed) == [])

        assert losses.empty() and not replica.faults
        lost, kept = (vllm for vllm in vllms if vllm.parent() == node)
        kill_with_workers(lost)
        assert isinstance(losses.get(timeout=300), ConnectionError)
        assert node.wait(300) == 1
        assert "ConnectionError: One of the training pool's vLLM servers" in (tmp_path / "node" / "log").read_text()
        assert not kept.is_running()


@pytest.mark.long
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("architecture", "options"),
    [("qwen3", {}), ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128})],
)
def test_a_tensor_parallel_server_follows_its_adapter(tmp_path, architecture, options):
    entry = tiny.build(tmp_path / "model", architecture, head_size=32, **options)
    layout = PoolLayout(per_node=3, sampler_replicas=1, tensor_parallel=2)
    with vllm_replica(sole_spec(entry), layout, tmp_path / "replica", HashStore()) as replica:
        (vllm,) = vllm_processes(entry)
        assert sum("Worker_TP" in " ".join(each.cmdline()) for each in vllm.children(recursive=True)) == 2
        job, untrained = replica.adapter("job"), replica.adapter("untrained")
        for version in (1, 2):
            update(job)
            answers = sample(job, GROUPS)
            assert {answer.version for answer in answers} == {version}
            assert all(follows(job, GROUPS, answers)) and not any(follows(untrained, GROUPS, answers))
        assert not replica.faults


@pytest.mark.parametrize(("command", "reason"), [("false", "ran out of memory"), ("absent", "is not installed")])
@pytest.mark.parametrize(
    "layout",
    [PoolLayout(per_node=3, sampler_replicas=2), PoolLayout(nodes=2, sampler_replicas=1)],
    ids=["own", "other"],
)
def test_the_leader_learns_why_a_server_did_not_start_on_any_node(tmp_path, tiny_entry, layout, command, reason):
    spec = sole_spec(tiny_entry, vllm_command=command)
    store = HashStore()
    if layout.nodes > 1:
        threading.Thread(target=serve_samplers, args=(spec, layout, 1, store, "127.0.0.1"), daemon=True).start()
    with pytest.raises(NotStartedError, match=reason), vllm_replica(spec, layout, tmp_path / "replica", store):
        pass
