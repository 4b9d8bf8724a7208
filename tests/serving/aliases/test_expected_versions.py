"""A change to an alias can name the version that it expects, and a retried rollback goes back once."""

from concurrent.futures import ThreadPoolExecutor

import anyio.from_thread
import pytest

from tests.support.tasks import MODEL

LIVE = "/v1/aliases/live"
CHANGES = {
    "set": lambda client, version: client.put(LIVE, json={"model": MODEL, "expected_version": version}),
    "rollback": lambda client, version: client.post(f"{LIVE}/rollback", json={"expected_version": version}),
    "delete": lambda client, version: client.delete(LIVE, params={"expected_version": version}),
}


def add_versions(client):
    for weight in (0.1, 0.2, 0.3):
        client.put(LIVE, json={"model": MODEL, "canary": {"model": MODEL, "weight": weight}}).raise_for_status()


def refusal(reply):
    return reply.status_code, reply.json()["error"]["code"]


@pytest.fixture
def client(stage):
    client = stage.tenant()
    add_versions(client)
    return client


@pytest.mark.long_on("postgres")
def test_a_change_that_expects_another_version_is_refused_even_once_the_alias_is_made_again(client):
    for change in CHANGES.values():
        assert {refusal(change(client, version)) for version in (0, 2, 4)} == {(409, "version_mismatch")}
    assert CHANGES["delete"](client, 3).status_code == 200
    assert {refusal(change(client, 3)) for change in CHANGES.values()} == {(409, "version_mismatch")}
    add_versions(client)
    assert {refusal(change(client, 3)) for change in CHANGES.values()} == {(409, "version_mismatch")}
    assert client.get(LIVE).json()["version"] == 6
    assert refusal(CHANGES["delete"](client, -1))[0] == 400


def test_of_racing_changes_that_expect_one_version_one_wins(stage, client):
    def race(changes, version):
        with anyio.from_thread.start_blocking_portal() as portal, ThreadPoolExecutor(len(changes)) as pool:
            racer = stage.client(client.headers["Authorization"].removeprefix("Bearer "))
            racer.portal = portal  # the server's caches need all concurrent requests on one event loop
            return sorted(pool.map(lambda change: change(racer, version).status_code, changes))

    assert race([*CHANGES.values()] * 2, 3) == [200, *[409] * 5]
    client.delete(LIVE)
    assert race([CHANGES["set"]] * 4, 0) == [200, *[409] * 3]


@pytest.mark.long_on("postgres")
def test_a_rollback_that_repeats_its_idempotency_key_goes_back_once(client):
    first, second = (client.post(f"{LIVE}/rollback", headers={"Idempotency-Key": "a"}).json() for _ in range(2))
    assert first == second == client.get(LIVE).json()
    assert first["canary"]["weight"] == 0.2
    other = client.post("/v1/aliases/other/rollback", headers={"Idempotency-Key": "a"})
    assert refusal(other) == (409, "idempotency_key_reused")


@pytest.mark.services
def test_the_list_says_where_a_rollback_goes_even_if_its_deployment_was_deleted(client):
    deployment = client.post("/v1/deployments", json={"model": MODEL}).json()
    client.put(LIVE, json={"model": deployment["model"], "keep_canary": True}).raise_for_status()
    client.put(LIVE, json={"model": MODEL}).raise_for_status()

    def target():
        return client.get("/v1/aliases").json()["data"][0]["rollback_target"]

    assert target()["model"] == deployment["model"]
    client.delete(f"/v1/deployments/{deployment['id']}").raise_for_status()
    assert target() == {"model": MODEL, "canary": {"model": MODEL, "weight": 0.3}}
    assert target().items() <= client.post(f"{LIVE}/rollback").json().items()
    client.delete(LIVE)
    assert client.get("/v1/aliases").json()["data"] == []
