import asyncio
import itertools
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tunery.accounts.tenants import create_tenant
from tunery.billing import caps, ledger
from tunery.billing.ledger import Charge
from tunery.billing.ledger_writer import LedgerWriter
from tunery.billing.usage import usage
from tunery.core.settings import DAY
from tunery.schemas.usage import UsageFilter

TIMES = st.one_of(st.integers(0, 4 * DAY), st.integers(0, 4).map(lambda day: day * DAY))


def read(platform, tenant_id, **filters):
    with platform.db.read() as session:
        return usage(session, tenant_id, UsageFilter(**filters))


@pytest.fixture
def tenant_id(platform):
    return create_tenant(platform, "acme", None).id


def test_money_is_rounded_on_the_total_not_per_request(platform, tenant_id):
    with platform.db.write() as session:
        ledger.append(session, [Charge(tenant_id, "input_tokens", str(n), 3, 50_000, "m") for n in range(1000)])
    assert read(platform, tenant_id).total_micros == 150  # each is 0.15 of a micro-dollar


def test_amounts_beyond_64_bits_stay_exact(platform, tenant_id):
    with platform.db.write() as session:
        ledger.append(session, [Charge(tenant_id, "input_tokens", "a", 2**50 + 1, 10**12, "m")])
    assert read(platform, tenant_id).total_micros == (2**50 + 1) * 10**6


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    used=st.lists(
        st.tuples(st.integers(0, 9), TIMES, st.integers(1, 10**7), st.integers(0, 10**7), st.sampled_from("ab"))
    ),
    start=TIMES,
    end=TIMES,
    key_id=st.sampled_from([None, "a"]),
)
def test_usage_is_the_sum_of_first_charges_in_range(platform, used, start, end, key_id):
    tenant_id = create_tenant(platform, "acme", None).id
    charges = [Charge(tenant_id, "output_tokens", str(s), n, rate, "m", key, "", at) for s, at, n, rate, key in used]
    for batch in (charges[:3], charges):
        with platform.db.write() as session:
            ledger.append(session, batch)
    firsts = {charge.source_key: charge for charge in reversed(charges)}.values()
    counted = [charge for charge in firsts if start <= charge.created_at < end and key_id in (None, charge.key_id)]
    found = read(platform, tenant_id, start_time=start, end_time=end, key_id=key_id)
    assert sum(line.quantity for line in found.data) == sum(charge.quantity for charge in counted)
    assert found.total_micros == (sum(charge.quantity * charge.rate for charge in counted) + 500_000) // 10**6
    divided = read(platform, tenant_id, start_time=start, end_time=end, key_id=key_id, group_by=["day", "key"])
    expected = Counter()
    for charge in counted:
        expected[f"1970-01-0{1 + charge.created_at // DAY}", charge.key_id] += charge.quantity
    assert {(line.day, line.key_id): line.quantity for line in divided.data} == expected
    assert divided.total_micros == found.total_micros
    with platform.db.read() as session:
        spent = caps.spent(session, tenant_id, key_id or "", "1970-01")
    assert spent == pytest.approx(read(platform, tenant_id, key_id=key_id).total_micros, abs=0.51)


def test_waiting_charges_share_a_commit_that_survives_a_fault_and_a_departed_caller(platform, tenant_id, monkeypatch):
    real, calls = ledger.append, itertools.count()

    def fails_once(session, charges):
        real(session, charges)
        if next(calls) == 0:
            raise OSError

    async def run():
        writer = LedgerWriter(platform.db)
        waits = [writer.record([Charge(tenant_id, "input_tokens", str(n), 1, 1, "m")]) for n in range(50)]
        waits[0].cancel()
        await asyncio.gather(*waits[1:])

    monkeypatch.setattr(ledger, "append", fails_once)
    asyncio.run(run())
    assert (read(platform, tenant_id).data[0].quantity, next(calls)) == (50, 2)
