"""Bills one request: reserves its highest possible cost against monthly caps, then charges what it used."""

import asyncio
import math
from collections.abc import Mapping
from functools import partial

from tunery.accounts.callers import Caller
from tunery.billing.ledger import Charge
from tunery.billing.ledger_writer import LedgerWriter
from tunery.billing.reservations import Reservations
from tunery.billing.tables import MILLION
from tunery.schemas.inference import InferenceRequest
from tunery.schemas.usage import Meter
from tunery.serving.models import Target


class RequestBilling:
    """One request's reservation and charge, at the rates in force when the request arrived."""

    def __init__(
        self,
        ledger: LedgerWriter,
        reservations: Reservations,
        caller: Caller,
        target: Target,
        source_key: str | None,
        billed_as: str | None,
    ) -> None:
        self._ledger = ledger
        self._reservations = reservations
        self._caller = caller
        self._target = target
        self._source_key = source_key  # what to record the charges under, if not the answer's id
        self._model = billed_as or target.name
        self._rates = target.rates
        self._reserved: int | None = None

    async def reserve(self, request: InferenceRequest) -> None:
        """Reserve the most that the request could cost, if the caller has a cap.

        The prompt has not been tokenised yet, so it is assumed to fill the context.
        """
        if self._caller.allowance.caps:
            context = self._target.base.context_length
            prompts = len(request.prompt_sizes)
            max_tokens = min(context, getattr(request, "max_completion_tokens", None) or request.max_tokens or context)
            max_cost = self._cost(
                {"input_tokens": prompts * context, "output_tokens": prompts * request.n * max_tokens}
            )
            await self._reservations.reserve(self._caller, max_cost)
            self._reserved = max_cost

    def charge(self, answer_id: str, used: Mapping[Meter, int]) -> asyncio.Future[None]:
        """Queue the charges for the tokens used, and return a future that is done once they are committed."""
        caller = self._caller
        charge = partial(
            Charge,
            caller.tenant_id,
            source_key=self._source_key or answer_id,
            model=self._model,
            key_id=caller.key_id,
            job_id=caller.job_id,
            step=caller.job_step.number if caller.job_step else None,
        )
        durable = self._ledger.record([charge(meter, quantity=n, rate=self._rates[meter]) for meter, n in used.items()])
        reserved = self._reserved
        if reserved is None:
            return durable
        self._reserved = None
        durable.add_done_callback(lambda _: self._reservations.settle(caller, reserved, self._cost(used)))
        return asyncio.shield(durable)  # a client that leaves must not free the reservation early

    def close(self) -> None:
        """Release the reservation of a request that was never charged."""
        if self._reserved is not None:
            self._reservations.settle(self._caller, self._reserved, 0)
            self._reserved = None

    def _cost(self, used: Mapping[Meter, int]) -> int:
        return math.ceil(sum(n * self._rates[meter] for meter, n in used.items()) / MILLION)
