"""The limits on names that the manual gives are the ones that are enforced."""

import importlib
import pkgutil
from collections import Counter

import pytest
from pydantic import ValidationError

from tests.support import tasks
from tunery import schemas
from tunery.accounts import tenants
from tunery.accounts.tables import KeyRow
from tunery.operations.tenant_deletion import delete_tenant
from tunery.schemas.base import Untrusted
from tunery.schemas.tenants import TenantRequest


def subclasses(model):
    return [model, *(each for child in model.__subclasses__() for each in subclasses(child))]


def test_no_field_has_a_limit_that_its_type_overrides():
    """In `name: Name = Field(max_length=100)`, pydantic silently keeps the limit that `Name` has."""
    for module in pkgutil.iter_modules(schemas.__path__):
        importlib.import_module(f"{schemas.__name__}.{module.name}")
    for model in subclasses(Untrusted):
        for name, field in model.model_fields.items():
            lengths = [limit.max_length for limit in field.metadata if hasattr(limit, "max_length")]
            assert not lengths or lengths[-1] == min(lengths), (model, name)
            kinds = Counter(type(limit).__name__ for limit in field.metadata)
            assert all(kinds[kind] < 2 for kind in ("MinLen", "Ge", "Gt", "Le", "Lt")), (model, name)


def test_each_name_may_be_as_long_as_the_manual_says_and_no_longer(stage):
    stage.platform.settings.allowed_destinations = "http://judge.invalid"
    client = stage.tenant()
    file_id = stage.job(stage.submit(client)).training_file_id
    grader = {"type": "string_check", "input": "a", "reference": "a", "operation": "eq"}

    def job(headers=None, **fields):
        return client.post("/v1/fine_tuning/jobs", json=tasks.job_body(file_id) | fields, headers=headers)

    for limit, send in [
        (100, lambda name: client.post("/v1/keys", json={"name": name})),
        (64, lambda name: client.put(f"/v1/aliases/{name}", json={"model": tasks.MODEL})),
        (64, lambda name: client.put(f"/v1/graders/{name}", json={"grader": grader})),
        (64, lambda name: client.put(f"/v1/endpoints/{name}", json={"url": "http://judge.invalid"})),
        (200, lambda name: client.post("/v1/trainers", json={"name": name, "model": tasks.MODEL})),
        (64, lambda name: job(suffix=name)),
        (64, lambda name: job(metadata={name: "a"})),
        (512, lambda name: job(metadata={"a": name})),
        (255, lambda name: job(headers={"Idempotency-Key": name})),
    ]:
        replies = [send("a" * length) for length in (limit, limit + 1)]
        assert [reply.status_code for reply in replies] == [200, 400], (replies[0].url, replies[0].text)
    assert TenantRequest(name="a" * 100)
    with pytest.raises(ValidationError, match="at most 100"):
        TenantRequest(name="a" * 101)


def test_a_tenant_and_a_key_that_were_given_longer_names_still_work(stage):
    name = "a" * 512
    tenant = tenants.create_tenant(stage.platform, name, None)
    stage.change(KeyRow, tenant.api_key_id, name=name)
    client = stage.client(tenant.api_key)
    assert client.get("/v1/keys").json()["data"][0]["name"] == name
    assert client.patch(f"/v1/keys/{tenant.api_key_id}", json={"monthly_cap_micros": 5}).json()["name"] == name
    assert tenants.reissue_key(stage.platform, name).name == name
    assert delete_tenant(stage.platform, name).id == tenant.id
