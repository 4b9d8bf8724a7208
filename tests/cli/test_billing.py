import json
from contextlib import closing

import pytest
import typer

from tests.support import stripe as stand_in
from tests.support import tasks
from tests.support.server import ADMIN_KEY, Server, eventually
from tunery.billing import ledger, months
from tunery.cli import money
from tunery.core.database import Database
from tunery.schemas import usage


@pytest.mark.parametrize(
    ("text", "micros"), [("25", 25_000_000), (" $1,200.5", 1_200_500_000), (".07", 70_000), ("None", None)]
)
def test_dollars_are_read_exactly(text, micros):
    assert money.limit(text) == micros


@pytest.mark.parametrize("text", ["1,50", "0,500", "-1", "nan", "1e3", "", "0.0000001"])
def test_what_is_not_plainly_dollars_is_refused(text):
    with pytest.raises(typer.BadParameter):
        money.limit(text)


def test_money_is_written_to_the_cent_or_finer():
    written = [
        usage.in_dollars(5_000_000),
        usage.in_dollars(-1234),
        usage.in_dollars(1234, 2),
        usage.in_dollars(1_234_567_890, 2),
    ]
    assert written == ["$5.00", "-$0.001234", "$0.0012", "$1,234.57"]


@pytest.mark.services
def test_an_operator_and_a_tenant_go_from_setup_to_a_reconciled_month(tunery, tmp_path, tiny_entry, _outside):
    with (
        stand_in.running() as stripe,
        Server(tmp_path / "data", tiny_entry, allowed_destinations=_outside.url, **stripe.settings) as server,
    ):
        tenant, _outside.answer = server.tenant(), lambda _: (200, None)

        def run(line, *more, **options):
            return tunery(
                *line.split(),
                *more,
                TUNERY_BASE_URL=server.url,
                TUNERY_API_KEY=tenant.key,
                TUNERY_ADMIN_KEY=ADMIN_KEY,
                **options,
            )

        assert "created" in run("billing setup").stdout
        assert "$2.00/M output" in run(f"prices set --model {tasks.MODEL} --output-price 2").stdout
        assert run("webhooks create", _outside.url).stdout.startswith("whsec_")
        subscription = stripe.pay(run("billing checkout").stdout.strip())
        used = tenant.sdk.chat(tasks.MODEL, "hi", max_tokens=5).usage
        run("billing credit acme 0.50 --reason welcome")
        stripe.deliver(server.admin)
        eventually(lambda: stripe.all("customer_balance_transaction"))
        assert stripe.counted("output_tokens").total() == 2 * used.completion_tokens
        assert "Stripe matches the ledger." in run("billing reconcile").stdout
        stripe.events.append(stripe.events[0])
        assert "surplus (!)" in run("billing reconcile", code=6).stdout
        assert "welcome" in run("billing statement").stdout
        assert "as in 2026-03" in run("billing statement 2026-3", code=1).stderr
        assert tenant.key_id in run("usage --by key --by day").stdout
        run("billing statements --csv all.csv")
        assert "-0.500000" in (tmp_path / "all.csv").read_text()
        assert json.loads(run("billing cap 20 --json").stdout)["monthly_cap_micros"] == 20_000_000
        assert (
            "rough guess"
            in run(
                f"jobs estimate --model {tasks.MODEL} --data rows.jsonl --grader grader.py --set "
                f"max_completion_tokens=8"
            ).stdout
        )
        with closing(Database(f"sqlite:///{tmp_path}/data/tunery.db")) as db, db.write() as session:
            ledger.append(session, [ledger.Charge(tenant.id, "input_tokens", "old", 5, 10**6, "m", created_at=1.6e9)])
        assert json.loads(run("billing archive 2020-09 --json").stdout)["charges"] == 1
        assert "archived" in run("billing archives").stdout
        assert "can be archived from" in run("billing archive 2999-01", code=1).stderr
        stripe.cancel(subscription)
        stripe.deliver(server.admin)
        invoice = f"billing invoice acme {months.this_month()}"
        assert "less than an hour ago" in run(invoice, code=1).stderr
        assert "less than an hour ago" in run(f"{invoice} --already-billed 0", code=1).stderr
        eventually(
            lambda: any(each["data"].get("status") == "cancelled" for each in _outside.requests if "data" in each)
        )
        assert (
            "suspended"
            in eventually(
                lambda: (
                    server.client(tenant.key)
                    .post("/v1/completions", json={"model": tasks.MODEL, "prompt": "a"})
                    .json()
                    .get("error")
                )
            )["message"]
        )
