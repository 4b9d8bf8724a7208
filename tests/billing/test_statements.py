"""Prices, adjustments, storage and statements, with no Stripe."""

import csv
import io
import time

import pytest

from tests.support import tasks
from tunery.accounts import keys
from tunery.billing import adjustments, ledger, months, prices, statements
from tunery.billing.tariffs import Tariff
from tunery.core.errors import ApiError
from tunery.core.scope import Paging
from tunery.core.settings import HOUR
from tunery.operations import tenant_deletion
from tunery.operations.storage_metering import meter_storage
from tunery.schemas.billing import AdjustmentRequest, PriceRequest
from tunery.schemas.keys import KeyRequest


@pytest.fixture
def client(clock, stage):
    return stage.tenant()


def set_price(stage, rate, after=None, meter="training_seconds", **scope):
    when = None if after is None else int(time.time()) + after
    return prices.set_price(stage.platform, PriceRequest(rates={meter: rate}, effective_at=when, **scope), None)


def lines(client, **query):
    return [
        (it["meter"], it["quantity"], it["amount_micros"])
        for it in client.get("/v1/usage", params=query).json()["data"]
    ]


def rows_of(reply):
    return list(csv.DictReader(io.StringIO(reply.content.decode("utf-8-sig"))))


def test_a_new_price_holds_from_its_second_and_leaves_the_past_alone(stage, client, clock):
    job = stage.admit(stage.submit(client))
    stage.observe_seconds(job, 10)
    stage.checkpoint(job, 1)
    change = set_price(stage, 1000 * 10**6, after=4, model=tasks.MODEL)
    quoted = [it for it in client.get("/v1/billing/prices").json()["data"] if it["model"] == tasks.MODEL]
    assert [(it["effective_at"], it["rates"]["training_seconds"]) for it in quoted] == [
        (None, 10**8),
        (change.effective_at, 10**9),
    ]
    clock.now += 10
    assert lines(client) == [("training_seconds", 10, 1000)]
    stage.observe_seconds(job, 20)
    stage.checkpoint(job, 2)
    assert lines(client) == [("training_seconds", 20, 14 * 100 + 6 * 1000)]
    with pytest.raises(ApiError, match="has taken effect"):
        prices.withdraw_price(stage.platform, change.id)
    with pytest.raises(ApiError, match="for the past"):
        set_price(stage, 1, after=-HOUR)


def test_the_entry_that_names_most_wins_and_a_coming_one_can_be_withdrawn(stage, client, clock):
    def rates():
        listed = {it["id"]: it["prices"]["training_seconds"] for it in client.get("/v1/models").json()["data"]}
        return [listed[name] for name in (tasks.MODEL, tasks.REAL_MODEL, "Qwen/Qwen3-4B")]

    set_price(stage, 1, model=tasks.MODEL), set_price(stage, 2, hardware_profile="cpu"), set_price(stage, 3)
    set_price(stage, 4, model=tasks.MODEL, hardware_profile="gpu")
    prices.withdraw_price(stage.platform, set_price(stage, 5, after=10, model=tasks.MODEL).id)
    set_price(stage, 6, after=10, hardware_profile="gpu")
    assert rates() == [1, 2, 3]
    clock.now += 10
    assert rates() == [1, 2, 6]


def test_repeating_the_key_of_a_withdrawn_price_makes_no_other(stage, clock):
    request = PriceRequest(rates={"training_seconds": 1}, effective_at=int(time.time()) + HOUR)
    price = prices.set_price(stage.platform, request, "once")
    assert prices.set_price(stage.platform, request, "once") == price
    prices.withdraw_price(stage.platform, price.id)
    with pytest.raises(ApiError, match="has been withdrawn"):
        prices.set_price(stage.platform, request, "once")
    assert prices.list_prices(stage.platform, Paging(10, None, "desc")).data == []


def test_seconds_are_divided_between_prices_with_none_lost(clock):
    tariff = Tariff({"m": 1}, ((clock.now - 7.3, {"m": 2}), (clock.now - 7.2, {"m": 3}), (clock.now + 5, {"m": 4})))
    assert [run for run in tariff.split_by_rate("m", 100, 110) if run[1]] == [(100, 3, 1), (103, 7, 3)]


def test_storage_is_metered_once_for_each_hour_and_the_time_that_a_thing_was_there(stage, client, clock):
    def upload():
        return client.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": b"x" * 3_000_000}).json()["id"]

    upload(), (brief := upload())
    set_price(stage, 10**7, after=HOUR // 2, meter="storage_mb_hours")
    clock.now += HOUR * 0.6
    client.delete(f"/v1/files/{brief}")
    seen = []
    for hours in (0, 0.5, 0, 1, 5):
        clock.now += hours * HOUR
        meter_storage(stage.platform)
        seen += lines(client)
    # 4.8 at first, and the four hours in which no server ran are free.
    assert seen == [("storage_mb_hours", n, micros) for n, micros in [(4, 1), (4, 1), (7, 31), (10, 61)]]


def test_a_jobs_model_is_stored_once_and_its_merge_counts(stage, client, clock):
    from tunery.serving.adapters.tables import AdapterRow
    from tunery.serving.deployments.tables import DeploymentRow

    stage.finish(job := stage.admit(stage.submit(client)))
    stage.deploy(
        deployment := client.post("/v1/deployments", json={"model": stage.job(job).fine_tuned_model}).json()["id"]
    )
    for adapter in client.get("/v1/adapters").json()["data"]:
        stage.change(AdapterRow, adapter["id"], size=10_100_000)
    with stage.platform.db.write() as session:
        (row := session.get(DeploymentRow, deployment)).size *= 1_000_000
    clock.now += HOUR
    meter_storage(stage.platform)
    assert lines(client, meter="storage_mb_hours")[0][1] == 10 + row.size // 1_000_000 == 17


def test_a_statement_lists_credits_as_new_rows_and_its_text_stays_text(stage, client, clock):
    tenant_id = stage.job(job := stage.admit(stage.submit(client))).tenant_id
    key = keys.create_key(stage.platform, tenant_id, KeyRequest(name="=HYPERLINK(1)"), None)
    with stage.platform.db.write() as session:
        ledger.append(session, [ledger.Charge(tenant_id, "input_tokens", "a", 5, 10**12, "m", key.id, job)])
    credit = AdjustmentRequest(amount_micros=-1_500_000, reason='-sorry, "all"', job_id=job)
    assert len({adjustments.adjust(stage.platform, tenant_id, credit, "once").id for _ in range(2)}) == 1
    path = f"/v1/billing/statements/{(month := months.this_month())}"
    found = client.get(path).json()
    assert (found["total_micros"], found["final"], found["adjustments"][0]["reason"]) == (
        3_500_000,
        False,
        credit.reason,
    )
    assert [(it["amount_usd"], it["reason"]) for it in rows_of(client.get(f"{path}/export"))] == [
        ("5.000000", ""),
        ("-1.500000", f"'{credit.reason}"),
    ]
    by_key = rows_of(client.get("/v1/usage/export", params={"group_by": "day,key"}))
    assert {(it["day"], it["key_name"]) for it in by_key} == {("2031-01-29", "'=HYPERLINK(1)")}
    assert client.get(f"/v1/fine_tuning/jobs/{job}").json()["spent_micros"] == 3_500_000
    clock.now = months.bounds(month)[1] + HOUR
    assert (client.get(path).json()["final"], client.get("/v1/billing").json()["spent_micros"]) == (True, 0)
    tenant_deletion.delete_tenant(stage.platform, tenant_id)
    assert [it.total_micros for it in statements.all_statements(stage.platform, month).data] == [3_500_000]


def test_without_stripe_its_routes_say_so(client):
    assert client.get("/v1/billing").json()["subscription"] is None
    for path in ("/v1/billing/checkout", "/v1/billing/portal", "/v1/stripe/webhook"):
        assert client.post(path).json()["error"]["code"] == "no_stripe"
