"""Monthly caps on inference."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import tasks, tiny
from tests.support.asking import ask
from tests.support.server import eventually
from tunery import APIError
from tunery.accounts import tenants
from tunery.accounts.callers import authenticate
from tunery.billing import caps
from tunery.billing.ledger import Charge
from tunery.billing.ledger_writer import LedgerWriter
from tunery.billing.months import this_month
from tunery.billing.reservations import Reservations
from tunery.core.errors import ApiError
from tunery.core.ids import digest
from tunery.schemas.tenants import TenantChanges


def customer_of(server, tenant, **options):
    key = tenant.sdk.keys.create("=customer", scope="inference", **options)
    return server.clients(tenant.id, key.api_key, key.id)


@pytest.mark.parametrize("whose", ["operator", "key"])
def test_however_many_requests_come_at_once_a_cap_is_passed_by_less_than_one(server, tenant, whose):
    cap = 3000
    caller = customer_of(server, tenant, monthly_cap_micros=cap) if whose == "key" else tenant
    if whose == "operator":
        server.admin.patch(f"/v1/admin/tenants/{tenant.id}", json={"monthly_cap_micros": cap}).raise_for_status()

    def until_refused(number):
        costs, options = [], {"stream": True, "stream_options": {"include_usage": True}} if number % 2 else {}
        with pytest.raises(openai.APIStatusError) as refusal:
            while True:
                answer = ask(caller, tasks.MODEL, **options)
                used = (list(answer)[-1] if options else answer).usage
                costs.append(
                    (used.prompt_tokens * tiny.PRICES.input_tokens + used.completion_tokens * tiny.PRICES.output_tokens)
                    / 1e6
                )
        assert (refusal.value.status_code, refusal.value.code) == (402, "monthly_cap_reached")
        assert ("$0.003" in refusal.value.message) == (whose == "operator")
        return costs

    with ThreadPoolExecutor(48) as pool:
        costs = [cost for each in pool.map(until_refused, range(48)) for cost in each]
    spent = tenant.sdk.billing.get().spent_micros
    assert cap <= spent < cap + max(costs) and spent == pytest.approx(sum(costs), abs=1)


def test_a_cap_stops_only_its_owner_and_lifts_at_once(server, tenant):
    customer = customer_of(server, tenant, monthly_cap_micros=0)
    with pytest.raises(APIError, match="spending limit"):
        customer.sdk.chat(tasks.MODEL, "hi", max_tokens=1)
    ask(tenant, tasks.MODEL)
    tenant.sdk.keys.set_cap(customer.key_id, None)
    ask(customer, tasks.MODEL)
    assert "tunery billing cap" in tenant.sdk.billing.set_cap(1).blocked
    file = tenant.sdk.files.upload(tasks.rows(1))
    for refused in (
        lambda: customer.sdk.chat(tasks.MODEL, "hi", max_tokens=1),
        lambda: tasks.start(tenant),
        lambda: tenant.sdk.deployments.create(tasks.MODEL),
        lambda: tenant.sdk.evaluations.create(
            models=[tasks.MODEL], data=file, grader={"type": "length", "max_words": 1}
        ),
    ):
        with pytest.raises(APIError) as refusal:
            refused()
        assert refusal.value.status == 402
    server.operator.billing.adjust(tenant.id, -1_000_000, "goodwill")
    assert tenant.sdk.billing.get().blocked is None
    server.operator.tenants.update(tenant.id, monthly_cap_micros=10**6)
    server.operator.billing.adjust(tenant.id, 2_000_000, "correction")
    assert "operator" in tenant.sdk.billing.set_cap(10**9).blocked


def test_a_request_that_fails_or_is_dropped_frees_what_it_reserved(tenant):
    tenant.sdk.billing.set_cap(300)  # less than one request reserves
    with pytest.raises(openai.BadRequestError):
        ask(tenant, tasks.MODEL, messages=[{"role": "user", "content": "a" * 300}])
    with ask(tenant, tasks.MODEL, stream=True, max_completion_tokens=20) as stream:
        next(stream)
    assert ask(tenant, tasks.MODEL).choices


def test_a_judge_served_here_gives_402_at_the_cap_rather_than_a_score_or_a_pass(tenant):
    prompt = [{"role": "user", "content": "Rate {{sample.output_text}}"}]
    judge = {"type": "score_model", "name": "judge", "model": tasks.MODEL, "input": prompt}
    rows = b'{"prompt": "a", "answer": "b"}\n{"prompt": "c", "answer": "d"}'
    file = tenant.http.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": ("a.jsonl", rows)}).json()
    tenant.http.patch("/v1/billing", json={"monthly_cap_micros": 0})
    run = {"grader": judge, "model_sample": "b", "item": {}}
    eventually(lambda: tenant.http.post("/v1/fine_tuning/alpha/graders/run", json=run).status_code == 402, 10)
    audit = tenant.http.post("/v1/graders/audit", json={"grader": judge, "file": file["id"]})
    assert audit.json()["error"]["code"] == "monthly_cap_reached"


def test_each_further_gateway_adds_at_most_what_was_left_and_one_request(platform):
    cap, cost, gateways = 1000, 70, 3
    made = tenants.create_tenant(platform, "acme", None)
    tenants.change_tenant(platform, made.id, TenantChanges(monthly_cap_micros=cap))
    caller, numbers = authenticate(platform, digest(made.api_key)), itertools.count()

    async def until_refused(reservations, writer):
        with pytest.raises(ApiError, match="monthly cap"):
            while True:
                await reservations.reserve(caller, 2 * cost)
                await writer.record([Charge(made.id, "output_tokens", str(next(numbers)), cost, 10**6, "a")])
                reservations.settle(caller, 2 * cost, cost)

    async def load():
        each = [(Reservations(platform.db), LedgerWriter(platform.db)) for _ in range(gateways)]
        await asyncio.gather(*(until_refused(*gateway) for gateway in each * 16))

    asyncio.run(load())
    with platform.db.read() as session:
        assert cap <= caps.spent(session, made.id, "", this_month()) < gateways * (cap + cost)
