import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tasks, tiny
from tests.support.tasks import MODEL
from tunery import APIError


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_entry):
    return tiny.save_adapter(tiny_entry, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def models(tenant, folder):
    return [tenant.sdk.adapters.upload(MODEL, folder).model for _ in range(3)]


def answering(tenant, name="live"):
    return tenant.sdk.chat(name, "hi", max_tokens=1).model


def test_changes_hold_at_once_and_rollbacks_walk_back_through_them(tenant, models):
    aliases = tenant.sdk.aliases
    for model in [*models, models[2]]:
        aliases.set("live", model)
        assert answering(tenant) == model
    for model in (models[1], models[0]):
        assert aliases.rollback("live").model == answering(tenant) == model
    with pytest.raises(APIError, match="no earlier version"):
        aliases.rollback("live")
    assert [version.model for version in aliases.history("live")] == [models[n] for n in (0, 1, 2, 1, 0)]
    assert [(alias.name, alias.version) for alias in aliases.list()] == [("live", 5)]
    assert "live" in [model.id for model in tenant.openai.models.list()]
    assert tenant.openai.models.retrieve("live").id == "live"


def test_a_canary_gets_its_share_and_its_own_line_of_the_bill(tenant, models):
    tenant.sdk.aliases.set("live", MODEL, canary=models[0], canary_weight=0.25)
    counts = Counter(answering(tenant) for _ in range(200))
    assert 20 < counts[models[0]] < 85  # five standard deviations
    assert {
        line.model: line.quantity for line in tenant.sdk.usage.get().data if line.meter == "output_tokens"
    } == counts


def test_moving_an_alias_drops_no_request(tenant, models):
    tenant.sdk.aliases.set("live", models[0])
    done = threading.Event()

    def keep_asking():
        return {answering(tenant) for _ in iter(done.is_set, True)}

    with ThreadPoolExecutor(4) as pool:
        askers = [pool.submit(keep_asking) for _ in range(4)]
        try:
            for model in models * 5:
                tenant.sdk.aliases.set("live", model)
                assert answering(tenant) == model
        finally:
            done.set()
    assert set().union(*(asker.result() for asker in askers)) == set(models)


def test_what_an_alias_or_its_rollback_needs_cannot_be_deleted(tenant, models):
    tenant.sdk.aliases.set("live", models[0])
    tenant.sdk.aliases.set("live", models[1])
    tenant.sdk.aliases.set("live", MODEL, canary=models[2])
    for model in models[1:]:
        with pytest.raises(APIError, match="in use by the alias live") as refusal:
            tenant.sdk.models.delete(model)
        assert refusal.value.status == 409
    with pytest.raises(APIError, match="is an alias"):
        tenant.sdk.models.delete("live")
    tenant.sdk.models.delete(models[0])
    tenant.sdk.aliases.rollback("live")
    with pytest.raises(APIError, match="is deleted"):
        tenant.sdk.aliases.rollback("live")
    assert answering(tenant) == models[1]

    tenant.sdk.aliases.delete("live")
    with pytest.raises(APIError, match="does not exist"):
        answering(tenant)
    assert tenant.sdk.models.delete(models[1]).deleted
    assert tenant.sdk.aliases.set("live", MODEL).rollback_to is None


def test_tenants_have_their_own_names_and_a_job_starts_from_the_model_behind_one(server, tenant, models):
    other = server.tenant()
    tenant.sdk.aliases.set("live", models[0])
    other.sdk.aliases.set("live", MODEL)
    assert (answering(tenant), answering(other)) == (models[0], MODEL)
    assert tasks.start(tenant, model="live").hyperparameters["lora_alpha"] == 8


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("ft:a", {"model": MODEL}, "name: "),
        ("b", {"model": "a"}, "a is an alias"),
        ("b", {"model": MODEL, "canary": {"model": MODEL, "weight": 5}}, "canary.weight: "),
    ],
)
def test_a_bad_alias_is_refused(tenant, name, body, message):
    tenant.sdk.aliases.set("a", MODEL)
    reply = tenant.http.put(f"/v1/aliases/{name}", json=body)
    assert (reply.status_code, message in reply.json()["error"]["message"]) == (400, True)
