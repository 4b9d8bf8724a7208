"""The state by which one gateway keeps tenants' requests out of each other's way."""

import asyncio
from collections import Counter

from tunery.core.settings import Settings
from tunery.serving.gateway.preparation import PreparationLimiter
from tunery.serving.gateway.schema_checks import SchemaChecker


class Sharing:
    """What all of a gateway's exchanges have in common, apart from the engines, the ledger and the rate limits."""

    def __init__(self, settings: Settings) -> None:
        self.cold_start_seconds = settings.cold_start_seconds
        self.schemas = SchemaChecker()
        self.preparation = PreparationLimiter()
        self.answer_bytes: Counter[str] = Counter()  # see `AnswerMemory`
        self.abandoned: set[asyncio.Task[None]] = set()  # each waits for an engine to finish with a closed exchange

    async def close(self) -> None:
        for task in self.abandoned:
            task.cancel()
        await asyncio.gather(*self.abandoned, return_exceptions=True)
        await self.schemas.close()
