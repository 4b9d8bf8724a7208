"""The money side of one request: what it reserves, and what it is charged, at the prices of when it came."""

import asyncio
import math
from collections.abc import Mapping

from tunery.accounts.callers import Caller
from tunery.billing.ledger import Charge, LedgerWriter
from tunery.billing.reservations import Reservations
from tunery.billing.tables import MILLION
from tunery.schemas.inference import InferenceRequest
from tunery.schemas.usage import Meter
from tunery.serving.models import Target


class Tab:
    def __init__(self, ledger: LedgerWriter, reservations: Reservations, caller: Caller, target: Target) -> None:
        self._ledger = ledger
        self._reservations = reservations
        self._caller = caller
        self._target = target
        self._rates = target.rates
        self._reserved: int | None = None

    async def reserve(self, request: InferenceRequest) -> None:
        """A prompt's tokens are not known yet, so it is taken to fill the context."""
        if self._caller.allowance.caps:
            context, prompts = self._target.base.context_length, len(request.prompt_sizes)
            longest = min(context, getattr(request, "max_completion_tokens", None) or request.max_tokens or context)
            most = self._cost({"input_tokens": prompts * context, "output_tokens": prompts * request.n * longest})
            await self._reservations.reserve(self._caller, most)
            self._reserved = most

    def charge(self, source_key: str, used: Mapping[Meter, int]) -> asyncio.Future[None]:
        """Done once the charges are durable."""
        caller, model = self._caller, self._target.name
        durable = self._ledger.record(
            [
                Charge(caller.tenant_id, meter, source_key, n, self._rates[meter], model, caller.key_id, caller.job_id)
                for meter, n in used.items()
            ]
        )
        if (reserved := self._reserved) is None:
            return durable
        self._reserved = None
        durable.add_done_callback(lambda _: self._reservations.settle(caller, reserved, self._cost(used)))
        return asyncio.shield(durable)  # a client that leaves must not free the reservation early

    def close(self) -> None:
        if self._reserved is not None:
            self._reservations.settle(self._caller, self._reserved, 0)
            self._reserved = None

    def _cost(self, used: Mapping[Meter, int]) -> int:
        return math.ceil(sum(n * self._rates[meter] for meter, n in used.items()) / MILLION)
