"""What another node takes from its leader, and what it refuses."""

import httpx
import pytest

from tests.support import tiny
from tests.support.vllm_pool import sole_spec
from tunery.schemas.attempts import DISK_VARIABLE
from tunery.schemas.models import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tunery.training_pool.vllm.relay import DiskLimits, authorization, disk_limits


@pytest.fixture
def node(start_node):
    return start_node(limits=DiskLimits(file_bytes=100, total_bytes=150))


@pytest.fixture
def leader(node):
    with httpx.Client(base_url=node.url, headers=node.headers, timeout=60, trust_env=False) as client:
        yield client


@pytest.mark.parametrize("key", ["", "Bearer wrong"])
def test_every_route_needs_the_key(node, leader, key):
    routes = [("PUT", f"/adapters/a/{ADAPTER_WEIGHTS}"), ("DELETE", "/adapters/a"), ("GET", "/servers/0/health")]
    routes += [
        ("POST", f"/servers/0/v1/{each}") for each in ("completions", "load_lora_adapter", "unload_lora_adapter")
    ]
    assert {leader.request(*route, headers={"Authorization": key}).status_code for route in routes} == {401}
    assert leader.get("/servers/0/health").is_success and not node.names()


def test_the_relays_key_is_the_replicas_own_and_does_not_give_its_key_away(tiny_entry):
    spec = sole_spec(tiny_entry)
    assert spec.key not in authorization(spec)
    assert authorization(spec) != authorization(spec.model_copy(update={"key": "another"}))


def test_files_are_bounded_in_size_and_in_sum_and_removing_them_makes_room(node, leader):
    def put(name, content):
        return leader.put(f"/adapters/{name}/{ADAPTER_WEIGHTS}", content=content).status_code

    assert [put("a", bytes(101)), put("a", iter([bytes(1)]))] == [413, 411]
    assert [put("a", bytes(100)), put("a", bytes(100)), put("b", bytes(51))] == [200, 200, 507]
    assert node.names() == ["a"]
    leader.delete("/adapters/a").raise_for_status()
    assert put("b", bytes(100)) == 200 and node.names() == ["b"]


def test_an_adapter_of_the_jobs_rank_fits_and_the_pods_disk_bounds_the_sum(tiny_entry, tmp_path, monkeypatch):
    monkeypatch.setattr("tunery.training_pool.vllm.relay._HEADER_BYTES", 0)
    size = (tiny.save_adapter(tiny_entry, tmp_path) / ADAPTER_WEIGHTS).stat().st_size
    assert size <= disk_limits(sole_spec(tiny_entry)).file_bytes < 3 * size
    monkeypatch.setenv(DISK_VARIABLE, "1000")
    assert disk_limits(sole_spec(tiny_entry)).total_bytes < 1000


def test_only_adapters_files_and_the_samplers_routes_are_reached(node, leader):
    for path in ["/adapters/a/other.txt", f"/adapters/%2E%2E/{ADAPTER_CONFIG}", f"/adapters/a%2Fb/{ADAPTER_CONFIG}"]:
        assert leader.put(path, content=b"{}").status_code == 404
    assert leader.delete("/adapters/%2E%2E").status_code == 404
    assert {leader.get(path).status_code for path in ["/servers/0/metrics", "/servers/1/health"]} == {404}
    for body in [{"lora_name": "../a"}, {"lora_name": 1}, {}, []]:
        assert leader.post("/servers/0/v1/load_lora_adapter", json=body).status_code == 400

    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        leader.put(f"/adapters/a/{name}", content=b"{}").raise_for_status()
    leader.post("/servers/0/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": "/elsewhere"})
    assert node.vllms[0].loads == [{"lora_name": "a", "lora_path": str(node.folder / "a")}]
