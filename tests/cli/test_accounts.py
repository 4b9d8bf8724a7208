"""The commands, and so the SDK's methods, for keys' spending and for naming tenants."""

from functools import partial

from tests.support.charges import charge_on
from tests.support.server import ADMIN_KEY


def test_keys_show_their_spending_and_the_last_full_key_can_be_kept(tunery, server, tenant, tmp_path):
    key = tenant.sdk.keys.create("Shop", scope="inference", monthly_cap_micros=3_000_000)
    for dollars, model in [(1, "a"), (2, "b")]:
        charge_on(server, tenant.id, dollars, key.id, model)
    listing = tunery("keys", "list", "--scope", "inference", "--live").stdout
    assert "at cap" in listing and tenant.key_id not in listing
    totals = tunery("usage", "--key-totals").stdout
    assert totals.splitlines()[2].split() == [key.id, f"…{key.ends_with}", "Shop", "$3.000000"]
    tunery("usage", "--key-totals", "--csv", "totals.csv")
    assert (tmp_path / "totals.csv").read_text().splitlines()[1].endswith(",3000000,3.000000")
    assert "not both" in tunery("usage", "--key-totals", "--by", "day", code=2).stderr
    assert "already have" in tunery("keys", "create", "Shop", "--unique-name", code=1).stderr
    assert "last live full key" in tunery("keys", "revoke", tenant.key_id, "--unless-last", code=1).stderr


def test_an_operator_renames_a_tenant_and_can_refuse_a_namesake(tunery, server, tenant):
    tenants = partial(tunery, "tenants", TUNERY_ADMIN_KEY=ADMIN_KEY)
    name = f"renamed-{tenant.id}"
    tenants("update", tenant.id, "--name", name)
    assert tenant.id in tenants("get", name).stdout
    for command in (["create", name], ["update", server.tenant().id, "--name", name]):
        assert "already exists" in tenants(*command, "--unique-name", code=1).stderr
