"""Asks a replica's engine whether it is well."""

from contextlib import suppress

import aiohttp

HEALTH_SECONDS = 5.0


async def is_healthy(engine: aiohttp.ClientSession) -> bool:
    with suppress(aiohttp.ClientError, TimeoutError):
        async with engine.get("/health", timeout=aiohttp.ClientTimeout(total=HEALTH_SECONDS)) as response:
            return response.ok
    return False
