import time
from datetime import datetime, timedelta

import pytest

from tests.support import tasks, tiny
from tests.support.server import ADMIN_KEY, eventually
from tests.support.tasks import MODEL
from tunery import APIError, Tunery


@pytest.fixture
def tenant(server):
    """These tests revoke its key, so it is not one that cleans up after itself."""
    return server.tenant()


@pytest.fixture
def operator(server):
    return Tunery(base_url=server.url, api_key=ADMIN_KEY)


def chat(client, model=MODEL, content="hi"):
    body = {"model": model, "messages": [{"role": "user", "content": content}], "max_tokens": 1}
    return client.post("/v1/chat/completions", json=body)


def test_a_key_works_until_it_is_revoked_or_expires(server, tenant):
    revoked = tenant.sdk.keys.create("a")
    expiring = tenant.sdk.keys.create("b", expires_at=datetime.now() + timedelta(seconds=3))
    first, second = server.client(revoked.api_key), server.client(expiring.api_key)
    assert first.get("/v1/files").is_success and second.get("/v1/files").is_success
    tenant.sdk.keys.revoke(revoked.id)
    assert "revoked" in first.get("/v1/files").json()["error"]["message"]
    eventually(lambda: "expired" in second.get("/v1/files").text, 6)
    assert [(key.name, bool(key.revoked_at)) for key in tenant.sdk.keys.list(2)] == [("b", False), ("a", True)]
    listing = tenant.http.get("/v1/keys").text
    assert revoked.api_key not in listing and "hash" not in listing


def test_a_repeated_create_leaves_one_working_secret(server, tenant):
    made = [tenant.http.post("/v1/keys", json={"name": "a"}, headers={"Idempotency-Key": "k"}).json() for _ in "12"]
    assert made[0]["id"] == made[1]["id"]
    assert [server.client(key["api_key"]).get("/v1/files").status_code for key in made] == [401, 200]


@pytest.mark.parametrize("body", [{"models": [MODEL]}, {"scope": "inference", "models": []}, {"expires_at": 5}])
def test_a_key_that_would_not_do_what_it_says_is_refused(tenant, body):
    assert tenant.http.post("/v1/keys", json={"name": "a", **body}).status_code == 400


def test_a_customers_key_sees_and_calls_only_its_models(server, tenant, tiny_entry, tmp_path):
    adapter = tenant.sdk.adapters.upload(MODEL, tiny.save_adapter(tiny_entry, tmp_path)).model
    tenant.sdk.aliases.set("support", adapter)
    keys = [tenant.sdk.keys.create(name, scope="inference", models=["support"]) for name in "ab"]
    customer, rival = (server.client(key.api_key) for key in keys)
    secret = "Something that one customer asked and another should not be able to detect."
    replies = [chat(client, "support", secret).json() for client in (customer, customer, rival)]
    assert [bool(reply["usage"]["prompt_tokens_details"]["cached_tokens"]) for reply in replies] == [False, True, False]
    assert replies[0]["model"] == "support"
    for other in (adapter, MODEL, "nothing"):
        assert (chat(customer, other).status_code, customer.get(f"/v1/models/{other}").status_code) == (404, 404)
    assert [(model["id"], model["prices"]) for model in customer.get("/v1/models").json()["data"]] == [("support", {})]
    assert [tenant.used("output_tokens", key_id=key.id) for key in keys] == [2, 1]


@pytest.mark.parametrize(("limit", "allowed"), [({"requests_per_minute": 3}, 3), ({"tokens_per_minute": 30}, 2)])
def test_a_keys_rate_limit_gives_429_and_spares_other_keys(server, tenant, limit, allowed):
    chat(tenant.http)  # so that no time passes in a cold start
    customer = server.client(tenant.sdk.keys.create("a", **limit).api_key)
    replies = [chat(customer) for _ in range(allowed + 1)]
    assert [reply.status_code for reply in replies] == [200] * allowed + [429]
    assert 0 < int(replies[-1].headers["Retry-After"]) <= 60
    assert chat(tenant.http).is_success


def test_an_operator_limits_suspends_and_rekeys_a_tenant(server, tenant, operator):
    customer = server.client(tenant.sdk.keys.create("a", scope="inference").api_key)
    operator.tenants.update(tenant.id, permitted_models=["test/long"])
    assert [model.id for model in tenant.sdk.models.list()] == ["test/long"]
    assert chat(customer).json()["error"]["code"] == "model_not_permitted"
    with pytest.raises(APIError, match="may not use"):
        tasks.start(tenant)

    assert operator.tenants.update(tenant.id, suspended=True).permitted_models == ["test/long"]
    assert chat(customer, "test/long").json()["error"]["code"] == "account_suspended"
    operator.tenants.update(tenant.id, suspended=False, permitted_models=None, requests_per_minute=1)

    fresh = server.client(operator.tenants.reissue_key(tenant.id).api_key)
    assert [client.get("/v1/models").status_code for client in (tenant.http, fresh, customer)] == [401, 200, 200]
    assert chat(fresh).is_success
    assert "This account is limited to 1 requests a minute" in chat(customer).text


def test_only_an_operator_can_act_for_a_tenant_and_it_is_recorded(server, tenant, operator):
    name = f"Café {time.time()}"
    named = server.tenant(name)
    file = Tunery(base_url=server.url, api_key=ADMIN_KEY, tenant=name).files.upload(tasks.rows(1))
    assert named.sdk.files.list() == [file]
    assert [(action.method, action.path) for action in operator.tenants.actions(name)] == [("POST", "/v1/files")]
    assert tenant.http.get("/v1/files", headers={"Tunery-Tenant": named.id}).status_code == 403
    server.tenant(name)
    with pytest.raises(APIError, match="Several tenants"):
        operator.tenants.actions(name)
