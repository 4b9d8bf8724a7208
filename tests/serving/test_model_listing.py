"""What listing models costs, and what it says of those that cannot run here."""

import itertools

import pytest

from tests.support import tasks
from tests.support.queries import counting
from tunery.accounts import tenants
from tunery.accounts.callers import Caller
from tunery.catalog import service as catalog
from tunery.serving.adapters.tables import AdapterRow
from tunery.serving.aliases.tables import AliasRow
from tunery.serving.deployments.tables import DeploymentRow
from tunery.serving.model_listing import get_model, list_models
from tunery.serving.pools.tables import PoolRow

EIGHT = "Qwen/Qwen3-8B"
_numbers = itertools.count()


@pytest.fixture
def tenant(stage):
    return tenants.create_tenant(stage.platform, "acme", None)


def add_models(stage, tenant, count, base=tasks.MODEL):
    """Add so many adapters, each with a deployment, and an alias for each of those. Return the last one's names."""
    with stage.platform.db.write() as session:
        for number in itertools.islice(_numbers, count):
            owned = {"id": f"row-{number}", "tenant_id": tenant.id}
            sizes = {"rank": 8, "alpha": 8, "size": 1, "blob_prefix": ""}
            adapter = AdapterRow(**owned, **sizes, model=f"ft:{number}", base_model_id=base, job_id=None, step=None)
            session.add(adapter)
            session.flush()
            deployment = DeploymentRow(
                **owned,
                key_id=tenant.api_key_id,
                model=f"ft:dedicated:{number}",
                source_model=adapter.model,
                base_model_id=base,
                adapter_id=adapter.id,
                asked_precision="auto",
                min_replicas=1,
                max_replicas=1,
                status="ready",
            )
            no_canary = {"canary_model": None, "canary_weight": 0, "rollback_to": None}
            alias = AliasRow(**owned, **no_canary, name=f"alias-{number}", version=1, model=deployment.model)
            session.add_all([deployment, alias, PoolRow(id=deployment.pool_id, base_model_id=base, demand_at=0)])
    return adapter.model, deployment.model, alias.name


def test_a_listing_makes_no_more_queries_for_more_models_and_a_limited_key_reads_only_its_own(stage, tenant):
    *_, alias = add_models(stage, tenant, 1)
    full = Caller(tenant.id, tenant.api_key_id)
    limited = Caller(tenant.id, tenant.api_key_id, scope="inference", models=frozenset([alias]))

    def listing(caller):
        with counting(stage.platform.db) as asked:
            return [model.id for model in list_models(stage.platform, caller).data], asked

    few, asked_for_few = listing(full)
    only_its_own = listing(limited)
    add_models(stage, tenant, 20)
    many, asked_for_many = listing(full)
    assert (len(many), asked_for_many.queries) == (len(few) + 60, asked_for_few.queries)
    assert listing(limited) == only_its_own
    assert only_its_own[0] == [alias]


def test_an_alias_stays_listed_when_its_model_does_not_and_each_entry_is_what_get_gives(stage, tenant):
    client = stage.client(tenant.api_key)
    adapter, deployment, alias = add_models(stage, tenant, 1)
    client.put("/v1/aliases/base", json={"model": tasks.MODEL}).raise_for_status()
    error = {"code": "a", "message": "b"}
    stage.change(DeploymentRow, alias.replace("alias", "row"), status="failed", error=error)
    catalog.retire(stage.platform, tasks.MODEL)
    caller = Caller(tenant.id, tenant.api_key_id)
    listed = {model.id: model for model in list_models(stage.platform, caller).data}
    assert {adapter, deployment, alias, "base", tasks.MODEL} & set(listed) == {adapter, alias, "base"}
    assert listed == {name: get_model(stage.platform, caller, name) for name in listed}
    assert listed[adapter].cannot_serve is None
    assert "is retired" in listed[adapter].cannot_train


def test_a_model_with_no_hardware_says_why_as_do_its_adapters_and_an_alias_with_it_as_canary(stage, tenant):
    stage.compute.refusal = lambda hardware: "it needs a GPU" if hardware.device == "cuda" else None
    client = stage.client(tenant.api_key)
    tuned = add_models(stage, tenant, 1, EIGHT)
    client.put("/v1/aliases/live", json={"model": tasks.MODEL, "canary": {"model": EIGHT, "weight": 0.1}})
    listed = {it["id"]: (it["cannot_serve"], it["cannot_train"]) for it in client.get("/v1/models").json()["data"]}
    reason = client.post("/v1/trainers", json={"name": "t", "model": EIGHT}).json()["error"]["message"]
    assert "needs a GPU" in reason
    assert {listed[name] for name in (EIGHT, *tuned)} == {(reason, reason)}
    assert (listed[tasks.MODEL], listed["live"]) == ((None, None), (reason, None))


def test_a_model_that_does_not_fit_in_memory_says_how_much_it_needs(stage, tenant):
    client = stage.client(tenant.api_key)
    stage.platform.settings.gpu_memory = 6 * 10**9
    model = client.get(f"/v1/models/{EIGHT}").json()
    assert model["cannot_serve"].startswith(f"Serving {EIGHT} in bfloat16 needs")
    assert model["cannot_train"].startswith(f"Training {EIGHT} needs")
    stage.platform.settings.gpu_memory = 80 * 10**9
    model = client.get(f"/v1/models/{EIGHT}").json()
    assert (model["cannot_serve"], model["cannot_train"]) == (None, None)
