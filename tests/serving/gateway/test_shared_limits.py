"""Several gateways on one PostgreSQL database hold one rate limit between them."""

import asyncio
import itertools
from contextlib import closing

import pytest

from tunery.accounts.callers import RateLimit
from tunery.core.database import Database
from tunery.core.errors import ApiError
from tunery.serving.gateway import shared_limits
from tunery.serving.gateway.shared_limits import open_limiter

pytestmark = [pytest.mark.services, pytest.mark.parametrize("database_url", ["postgres"], indirect=True)]


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    monkeypatch.setattr(shared_limits, "WAIT_SECONDS", 30)  # a slow machine must not look like an outage


async def admitted(gateway, limits):
    try:
        await gateway.admit_everywhere(limits)
    except ApiError as error:
        assert error.status == 429
        return False
    return True


def refilled(per_minute, started_at):
    return per_minute * (asyncio.get_running_loop().time() - started_at) / 60


@pytest.mark.parametrize("at_once", [True, False])
@pytest.mark.parametrize("per_minute", [5, 60, 1000])
def test_ten_gateways_admit_a_limit_of_requests_to_within_a_fifth(platform, per_minute, at_once):
    gateways = [open_limiter(platform.db) for _ in range(10)]
    limits = [RateLimit("key-a", "requests", per_minute), RateLimit("org-a", "requests", 10**6)]
    senders = list(itertools.islice(itertools.cycle(gateways), 4 * per_minute))

    async def scene():
        started_at = asyncio.get_running_loop().time()
        if at_once:
            outcomes = await asyncio.gather(*(admitted(gateway, limits) for gateway in senders))
        else:
            outcomes = [await admitted(gateway, limits) for gateway in senders]
        assert 0.8 * per_minute <= sum(outcomes) <= 1.2 * per_minute + refilled(per_minute, started_at)

    asyncio.run(scene())


@pytest.mark.parametrize("per_minute", [2000, 200_000])
def test_four_gateways_admit_a_limit_of_tokens_to_within_a_fifth(platform, per_minute):
    gateways = [open_limiter(platform.db) for _ in range(4)]
    limits = [RateLimit("org-a", "tokens", per_minute)]
    tokens = per_minute // 100

    async def scene():
        started_at = asyncio.get_running_loop().time()
        used = 0
        for gateway in gateways * 100:
            if await admitted(gateway, limits):
                gateway.spend(limits, "tokens", tokens)
                used += tokens
        assert 0.8 * per_minute <= used <= 1.2 * per_minute + refilled(per_minute, started_at)

    asyncio.run(scene())


def test_without_the_database_a_gateway_keeps_the_limit_by_itself(database_url):
    limits = [RateLimit("key-a", "requests", 3)]
    with closing(Database(database_url + "-missing")) as db:
        gateway = open_limiter(db)

        async def scene():
            return [await admitted(gateway, limits) for _ in range(5)]

        assert asyncio.run(scene()) == [True, True, True, False, False]
