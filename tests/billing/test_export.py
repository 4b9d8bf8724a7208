"""The export to Stripe, and reconciling the two."""

import random
from collections import Counter
from contextlib import contextmanager, suppress

import pytest
from sqlalchemy import delete, update

from tunery.billing import months
from tunery.billing.stripe import batches
from tunery.billing.stripe.tables import BatchRow, CustomerRow
from tunery.billing.tables import LedgerRow
from tunery.core.database import Database
from tunery.core.settings import DAY, HOUR

JANUARY, FEBRUARY = "2031-01", "2031-02"
MONTH_END = months.bounds(JANUARY)[1]
METERS = ("input_tokens", "output_tokens", "training_seconds")


class Crash(BaseException):
    pass


@contextmanager
def crashing(monkeypatch, transactions, committed):
    """The server dies at the end of that many transactions, just before the commit or just after."""
    real, left = Database.write, iter(range(transactions, -1, -1))

    @contextmanager
    def write(db, exclusive=True):
        with real(db, exclusive) as session:
            yield session
            if (dies := not next(left)) and not committed:
                raise Crash
        if dies:
            raise Crash

    with monkeypatch.context() as patch, suppress(Crash):
        patch.setattr(Database, "write", write)
        yield


def total(shop, month=JANUARY):
    return shop.http.get(f"/v1/billing/statements/{month}").json()["total_micros"]


def test_a_months_batches_add_up_to_its_statement_to_the_micro_dollar(shop, stripe, monkeypatch):
    monkeypatch.setattr(batches, "MAX_BATCH_ROWS", 2)
    shop.subscribe()
    for _ in range(3):
        for model in "abcab":
            shop.use(1, "input_tokens", model)  # 1.5 micro-dollars
        shop.settle(300)
    assert stripe.counted("input_tokens") == {JANUARY: total(shop)} == {JANUARY: 9 + 9 + 5}
    assert (len(stripe.events), shop.differences()) == (9, [])


def test_an_event_whose_reply_is_lost_is_billed_once_and_the_queue_moves_on(shop, stripe):
    shop.subscribe()
    shop.use(10), shop.use(10, "training_seconds")
    stripe.faults = ["lost"]
    shop.settle(300)
    shop.settle(30)
    assert [event["value"] for event in stripe.events] == [40, 1000]
    assert shop.differences() == []


def test_a_crash_at_any_step_loses_nothing_and_bills_nothing_twice(shop, stripe, monkeypatch):
    shop.subscribe()
    for transactions in range(13):
        for committed in (False, True):
            shop.use(1), shop.adjust(-10_000)
            with crashing(monkeypatch, transactions, committed):
                shop.settle(300)
            shop.settle(20)
    assert stripe.counted("output_tokens") == {JANUARY: 26 * 4}
    assert sum(each["amount"] for each in stripe.all("customer_balance_transaction")) == -26
    assert shop.differences() == []


@pytest.mark.parametrize(("fault", "resent"), [("lost", []), ("unsent", [200])])
def test_after_a_day_in_doubt_only_what_stripe_lacks_is_sent_again(shop, stripe, fault, resent):
    shop.subscribe()
    shop.use(10)
    stripe.faults = [fault]
    shop.settle(300)
    shop.settle(DAY + 1)
    assert len(stripe.events) == (fault == "lost")
    assert shop.differences() == [("in_doubt", 40)] * len(resent)
    assert shop.resend() == resent
    shop.settle()
    assert (stripe.counted("output_tokens"), shop.differences()) == ({JANUARY: 40}, [])


def test_days_of_plain_refusals_put_nothing_in_doubt(shop, stripe):
    shop.subscribe()
    shop.use(10)
    stripe.faults = [429, 429]
    shop.settle(300), shop.settle(DAY)
    ((waiting),) = shop.report()["differences"]
    assert (waiting["kind"], waiting["needs_action"], "429" in waiting["detail"]) == ("waiting", True, True)
    shop.settle(30)
    assert shop.differences() == []


@pytest.mark.parametrize(("reported", "kind"), [(True, "rejected"), (False, "missing")])
def test_an_event_that_stripe_takes_and_then_drops_is_named_and_can_be_sent_again(shop, stripe, reported, kind):
    shop.subscribe()
    shop.use(10)
    stripe.faults = ["dropped"]
    shop.settle(300)
    late, stripe.outbox = stripe.outbox, stripe.outbox * reported
    shop.settle()
    assert shop.resend() == [409] * reported  # the summaries may still lag
    shop.settle(7 * HOUR)
    assert (shop.differences(), shop.resend()) == ([(kind, 40)], [200])
    stripe.outbox = late
    shop.settle()
    assert (stripe.counted("output_tokens"), shop.differences()) == ({JANUARY: 40}, [])


def test_of_an_hours_batches_only_those_that_add_up_to_the_gap_are_sent_again(shop, stripe):
    shop.subscribe()
    for quantity, fault in [(15, None), (10, "dropped"), (8, "dropped")]:
        shop.use(quantity)
        stripe.faults = [fault]
        shop.settle(300)
        stripe.outbox.clear()
    shop.settle(7 * HOUR)
    counted = stripe.events[0]["identifier"].partition(".")[0]
    assert shop.admin.post(f"/v1/admin/stripe/batches/{counted}/resend").status_code == 409
    assert shop.resend() == [200, 200]
    shop.settle()
    assert (stripe.counted("output_tokens"), shop.differences()) == ({JANUARY: 132}, [])


@pytest.mark.parametrize("fault", [400, 500, "unsent"])
def test_a_credit_that_fails_holds_up_no_usage_and_arrives_once(shop, stripe, fault):
    shop.subscribe()
    shop.adjust(-50_000)
    stripe.faults = [fault]
    shop.settle(300)
    shop.use(10)
    stripe.faults = [None, fault]
    shop.settle(300)
    assert stripe.counted("output_tokens") == {JANUARY: 40}
    stripe.faults = []
    assert shop.resend() == [200] * (fault == 400)
    shop.settle(30)
    assert ([it["amount"] for it in stripe.all("customer_balance_transaction")], shop.differences()) == ([-5], [])


def test_reconciling_confirms_a_credit_whose_reply_was_lost(shop, stripe):
    shop.subscribe()
    shop.adjust(-50_000)
    stripe.faults = ["lost"]
    shop.settle(300)
    assert [it["amount"] for it in stripe.all("customer_balance_transaction")] == [-5]
    assert shop.differences() == []
    shop.settle(300)
    assert [it["amount"] for it in stripe.all("customer_balance_transaction")] == [-5]


def test_usage_that_missed_its_invoice_goes_on_the_next(shop, stripe, clock):
    shop.subscribe()
    clock.now = MONTH_END - 10
    shop.use(1)
    shop.settle(300)
    clock.now -= 300
    shop.use(10)
    shop.settle(2 * HOUR)
    assert stripe.counted("output_tokens", invoiced=True) == {JANUARY: 4, FEBRUARY: 40}
    assert (shop.differences(JANUARY), shop.differences(FEBRUARY)) == ([("moved", 40)], [("moved", -40)])


def test_what_no_subscription_covers_is_named_and_not_sent(shop, stripe):
    shop.use(1)
    shop.settle(10)
    assert shop.differences() == [("unsubscribed", 4)]
    shop.subscribe()
    shop.use(10), shop.settle(300), shop.use(100), shop.settle(10)
    stripe.change(shop.subscription, "canceled")
    shop.use(1000)
    shop.settle(300)
    assert shop.differences() == [("unsubscribed", 4004), ("uninvoiced", 400)]
    assert stripe.counted("output_tokens") == {JANUARY: 40}


def test_a_fraction_used_before_subscribing_is_not_taken_for_an_edited_ledger(shop):
    shop.admin.post("/v1/admin/prices", json={"rates": {"output_tokens": 137_000}}).raise_for_status()
    shop.use(3), shop.settle(10), shop.subscribe(), shop.use(10), shop.settle(300)
    assert shop.differences() == [("unsubscribed", 1)]


def test_lag_a_surplus_and_a_part_of_a_cent_are_told_apart(shop, stripe):
    shop.subscribe()
    shop.use(10), shop.adjust(-12_000)
    stripe.lag = HOUR
    shop.settle(300)
    assert shop.differences() == [("lagging", 40), ("rounding", -2000)]
    assert not any(each["needs_action"] for each in shop.report()["differences"])
    stripe.events.append(stripe.events[0] | {"value": 7})
    shop.settle(HOUR)
    assert shop.differences()[0] == ("surplus", -7)


def test_what_a_backup_holds_as_unsent_is_not_sent_by_itself(shop, stripe):
    shop.subscribe()
    shop.use(10)
    with shop.platform.db.write() as session:
        batches.note_restore(session)
    shop.use(1)
    shop.settle(300)
    assert (stripe.counted("output_tokens"), shop.differences()) == ({JANUARY: 4}, [("in_doubt", 40)])


@pytest.mark.parametrize("sent_since", [False, True])
def test_what_a_backup_holds_as_unsent_can_be_resent_only_if_it_never_went(shop, stripe, clock, sent_since):
    shop.subscribe()
    clock.now += HOUR - 10
    shop.use(10), shop.adjust(250_000)
    if sent_since:  # with a row that the backup lacks, and so under the next hour
        clock.now += 20
        shop.use(1), shop.settle(300)
    with shop.platform.db.write() as session:
        session.exec(delete(LedgerRow).where(LedgerRow.quantity == 1))
        session.exec(update(LedgerRow).values(batch_id=None)), session.exec(delete(BatchRow))
        batches.note_restore(session)
    shop.settle(7 * HOUR)
    assert shop.resend() == [409 if sent_since else 200] * 2
    shop.settle()
    assert (len(stripe.events), len(stripe.all("customer_balance_transaction"))) == (1, 1)


def test_a_deleted_tenants_last_usage_is_still_sent(shop, stripe):
    from tunery.operations.tenant_deletion import purge_deleted

    shop.subscribe()
    shop.use(10)
    shop.admin.delete(f"/v1/admin/tenants/{shop.tenant_id}").raise_for_status()
    shop.settle(10)
    purge_deleted(shop.platform)
    shop.settle(300)
    assert (stripe.counted("output_tokens"), shop.differences()) == ({JANUARY: 40}, [])


@pytest.mark.services
@pytest.mark.long_on("postgres")
def test_whatever_happens_stripe_matches_the_ledger_or_the_difference_is_named(shop, stripe, clock, monkeypatch):
    kinds = Counter()
    for seed in range(4):
        draw = random.Random(seed)
        with shop.platform.db.write() as session:
            session.exec(update(CustomerRow).values(next_run_at=None))
        month = months.month_of(clock.now + 32 * DAY)
        end = months.bounds(month)[1]
        clock.now, stripe.events, stripe.lag = (
            end - draw.choice([HOUR, DAY, 3 * DAY]),
            [],
            draw.choice([0, 600, 3 * HOUR]),
        )
        shop.new_tenant()
        shop.subscribe()
        change = {"rates": {"output_tokens": draw.randrange(10**7)}, "effective_at": end - draw.randrange(1800)}
        shop.admin.post("/v1/admin/prices", json=change).raise_for_status()
        both = [month, months.month_of(end)]
        for _ in range(24):
            for _ in range(draw.randrange(4)):
                shop.use(draw.randrange(1, 10**4), draw.choice(METERS), draw.choice("abc"))
            if draw.random() < 0.15:
                shop.adjust(draw.choice([-1, 1]) * draw.randrange(1, 10**5))
            stripe.faults = draw.choices(
                [None, 429, 500, "500 after", "lost", "unsent", "dropped"], k=draw.randrange(3)
            )
            stripe.outbox = draw.choices(
                stripe.outbox, k=draw.randrange(2 * len(stripe.outbox) + 1)
            )  # some are lost, and some repeated
            with crashing(monkeypatch, draw.randrange(25), draw.random() < 0.5):
                shop.settle(draw.choices([30, 300, 3000, 25 * HOUR], [2, 6, 2, 1])[0])
            if draw.random() < 0.15:
                kinds += _explained(shop, stripe, both)
                shop.resend(draw.choice(both))
        stripe.faults = []
        for _ in range(3):
            shop.settle(25 * HOUR)
            kinds += _explained(shop, stripe, both)
            for each in both:
                shop.resend(each)
        if not any(it["batch_ids"] for each in both for it in shop.report(each)["differences"] if it["needs_action"]):
            kinds["settled"] += 1
            assert all(stripe.counted(meter).total() == _ledger(shop, both)[meter] for meter in METERS)
    assert {"in_doubt", "rejected", "missing", "moved", "waiting", "lagging"} <= set(kinds) and kinds["settled"] >= 3


def _ledger(shop, both):
    found = Counter()
    for month in both:
        for line in shop.http.get(f"/v1/billing/statements/{month}").json()["lines"]:
            found[line["meter"]] += line["amount_micros"]
    return found


def _explained(shop, stripe, both):
    """Checks the report against the statement and against what the stand-in holds."""
    kinds, ledger = Counter(), _ledger(shop, both)
    for meter in METERS:
        assert stripe.counted(meter).total() <= ledger[meter]
    balance = stripe.all("customer_balance_transaction", customer=shop.subscription["customer"])
    assert len({each["metadata"]["tunery_batch"] for each in balance}) == len(balance)
    for month in both:
        report = shop.report(month)
        assert sum(it["ledger_micros"] for it in report["totals"]) == total(shop, month)
        kinds.update(it["kind"] for it in report["differences"])
        for meter in (*METERS, "adjustments"):
            named = Counter()
            for it in report["differences"]:
                named[it["kind"] == "late"] += it["amount_micros"] * (it["meter"] == meter)
            assert named[False] == sum(
                it["ledger_micros"] - it["stripe_micros"] for it in report["totals"] if it["meter"] == meter
            )
            unconfirmed = sum(
                it["amount_micros"]
                for it in report["differences"]
                if it["meter"] == meter and it["kind"] in ("in_doubt", "waiting")
            )
            assert stripe.counted(meter)[month] - stripe.counted(meter, invoiced=True)[month] <= named[True] + abs(
                unconfirmed
            )
    assert "unbatched" not in kinds
    return kinds
