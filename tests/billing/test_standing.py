"""What keys and tenants have spent, whether they can spend more, and the guards on revoking and naming them."""

import csv
import time
from functools import partial

import pytest

from tests.support.charges import charge
from tests.support.queries import counting
from tunery.billing import standing
from tunery.core.settings import DAY
from tunery.schemas.base import Page
from tunery.schemas.keys import Key
from tunery.schemas.tenants import Tenant


def new_key(shop, name, **options):
    return shop.http.post("/v1/keys", json={"name": name, **options}).raise_for_status().json()["id"]


def listed(shop, **query):
    keys = shop.http.get("/v1/keys", params=query).raise_for_status().json()["data"]
    return {key["id"]: (key["status"], key["spent_micros"]) for key in keys}


def test_a_status_says_what_stops_a_key_or_a_tenant_from_spending(shop, clock):
    capped = new_key(shop, "capped", monthly_cap_micros=2_000_000)
    free = new_key(shop, "free")
    reader = new_key(shop, "reader", scope="read")
    path = f"/v1/admin/tenants/{shop.tenant_id}"
    charge(shop.platform.db, shop.tenant_id, 2, capped)
    assert listed(shop, limit=3) == {capped: ("at_cap", 2_000_000), free: ("active", 0), reader: ("active", 0)}
    assert shop.http.patch(f"/v1/keys/{capped}", json={"monthly_cap_micros": 2_000_001}).json()["status"] == "active"

    tenant = shop.admin.patch(path, json={"monthly_cap_micros": 1}).json()
    assert (tenant["status"], tenant["spent_micros"]) == ("at_cap", 2_000_000)
    assert [listed(shop)[key][0] for key in (free, reader)] == ["account_at_cap", "active"]

    clock.now += 5 * DAY  # into the next month
    assert listed(shop)[capped] == ("active", 0)
    shop.subscribe()
    shop.stripe.change(shop.subscription, "canceled")
    shop.settle()
    assert listed(shop)[free][0] == shop.admin.get(path).json()["status"] == "unpaid"
    assert shop.admin.patch(path, json={"suspended": True}).json()["status"] == "suspended"


def test_spending_takes_no_query_for_each_row(shop):
    new_key(shop, "second")
    keys = Page[Key](**shop.http.get("/v1/keys").json())
    fill_keys = partial(standing.of_keys, shop.platform, shop.tenant_id)
    shop.new_tenant()
    tenants = Page[Tenant](**shop.admin.get("/v1/admin/tenants").json())
    for fill, page in [(fill_keys, keys), (partial(standing.of_tenants, shop.platform), tenants)]:
        with counting(shop.platform.db) as first:
            fill(Page.of(page.data[:1]))
        with counting(shop.platform.db) as both:
            fill(page)
        assert len(page.data) == 2 and first.queries == both.queries


def test_only_a_live_full_key_keeps_another_from_being_the_last(shop, clock):
    (first,) = listed(shop)
    new_key(shop, "customer", scope="inference")
    expiring = new_key(shop, "expiring", expires_at=int(time.time()) + 60)
    revoked = new_key(shop, "revoked")
    assert shop.http.delete(f"/v1/keys/{revoked}?unless_last=true").json()["status"] == "revoked"
    clock.now += 60
    assert listed(shop)[expiring][0] == "expired"
    assert list(listed(shop, scope="full", live=True)) == [first]
    assert shop.http.delete(f"/v1/keys/{first}?unless_last=true").json()["error"]["code"] == "last_full_key"
    assert shop.http.delete(f"/v1/keys/{expiring}?unless_last=true").is_success
    assert shop.http.delete(f"/v1/keys/{first}").is_success


@pytest.mark.parametrize(("client", "path"), [("http", "/v1/keys"), ("admin", "/v1/admin/tenants")])
def test_a_unique_name_refuses_a_namesake_but_not_a_retry(shop, client, path):
    http = getattr(shop, client)
    create = partial(http.post, f"{path}?unique_name=true", json={"name": "Shop"})
    first, retried = (create(headers={"Idempotency-Key": "once"}).json() for _ in range(2))
    assert first["id"] == retried["id"]
    error = create().json()["error"]
    assert (error["code"], error["param"]) == ("name_taken", "name")
    http.delete(f"{path}/{first['id']}").raise_for_status()
    assert create().is_success
    assert http.post(path, json={"name": "Shop"}).is_success


def test_renaming_a_tenant_changes_nothing_else(shop):
    rename = partial(shop.admin.patch, f"/v1/admin/tenants/{shop.tenant_id}?unique_name=true")
    shop.admin.post("/v1/admin/tenants", json={"name": "Taken"}).raise_for_status()
    before = rename(json={"requests_per_minute": 7}).json()
    assert rename(json={"name": "taken "}).json()["error"]["code"] == "name_taken"
    assert rename(json={"name": ""}).status_code == 400
    assert rename(json={"name": None}).json() == rename(json={"name": before["name"]}).json() == before
    assert rename(json={"name": "New"}).json() == shop.admin.get("/v1/admin/tenants/New").json()
    assert shop.admin.get("/v1/admin/tenants/New").json() == before | {"name": "New"}


def test_usage_has_a_total_for_each_key_even_if_their_names_are_alike(shop):
    first, second = (new_key(shop, "Shop") for _ in range(2))
    for dollars, key_id, model in [(1, first, "a"), (3, first, "b"), (5, second, "a"), (2, "", "a")]:
        charge(shop.platform.db, shop.tenant_id, dollars, key_id, model)
    report = shop.http.get("/v1/usage?group_by=key,day").json()
    totals = [(total["key_id"], total["key_name"], total["amount_micros"]) for total in report["key_totals"]]
    assert totals == [(second, "Shop", 5_000_000), (first, "Shop", 4_000_000), (None, None, 2_000_000)]
    assert shop.http.get("/v1/usage").json()["key_totals"] == []
    rows = csv.DictReader(shop.http.get("/v1/usage/export?key_totals=true").content.decode("utf-8-sig").splitlines())
    endings = {key["id"]: key["ends_with"] for key in shop.http.get("/v1/keys").json()["data"]}
    assert [(row["key_id"], row["key_ends_with"].lstrip("'"), row["amount_usd"]) for row in rows] == [
        (second, endings[second], "5.000000"),
        (first, endings[first], "4.000000"),
        ("", "", "2.000000"),
    ]
