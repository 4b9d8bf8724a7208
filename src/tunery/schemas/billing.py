"""A tenant's account and statements, and the operator's prices, adjustments and dealings with Stripe."""

from typing import Annotated, Literal

from pydantic import Field

from tunery.schemas.base import MONTH, Input, Name, Output
from tunery.schemas.catalog import PriceChanges
from tunery.schemas.models import Rate
from tunery.schemas.usage import END_OF_TIME, Micros, UsageLine

Month = Annotated[str, Field(pattern=MONTH, description="In UTC, as in 2026-03.")]


class CapChange(Input):
    monthly_cap_micros: Micros | None = Field(description="Null removes it.")


class Account(Output):
    object: Literal["billing.account"] = "billing.account"
    month: str
    spent_micros: int
    monthly_cap_micros: int | None = Field(description="Your own. The lower of the two caps holds.")
    operator_cap_micros: int | None
    subscription: str | None = Field(description="none, active, past_due or cancelled. Null without Stripe.")
    suspends_at: int | None = Field(description="When, for want of payment, spending stops or stopped.")
    blocked: str | None = Field(description="Why nothing can be spent now, if that is so.")


class Link(Output):
    url: str


class AdjustmentRequest(Input):
    amount_micros: int = Field(ge=-(10**15), le=10**15, strict=True, description="Negative for a credit.")
    reason: Name = Field(description="The tenant sees it.")
    job_id: Name | None = Field(None, description="The job or evaluation that it corrects.")


class Adjustment(Output):
    id: str
    object: Literal["adjustment"] = "adjustment"
    created_at: int
    amount_micros: int
    reason: str
    job_id: str | None


class Statement(Output):
    object: Literal["statement"] = "statement"
    tenant_id: str
    tenant_name: str
    month: str
    final: bool = Field(description="Whether the month is over, and nothing more can be added to it.")
    lines: list[UsageLine]
    adjustments: list[Adjustment] = Field(description="What the line `adjustments` is made of.")
    total_micros: int


class Rates(PriceChanges):
    """In micro-dollars per million units."""

    storage_mb_hours: Rate | None = None


class PriceRequest(Input):
    """With neither a model nor a hardware profile, it holds for all."""

    rates: Rates
    model: Name | None = Field(None, description="A base model.")
    hardware_profile: Literal["cpu", "gpu"] | None = None
    effective_at: int | None = Field(None, ge=0, le=END_OF_TIME, description="Unix seconds. By default now.")


class Price(Output):
    id: str
    object: Literal["price"] = "price"
    effective_at: int
    model: str | None
    hardware_profile: str | None
    rates: dict[str, int]


class Quote(Output):
    """What a base model, or storage, costs a tenant."""

    model: str | None
    effective_at: int | None = Field(description="Null for the rates that hold now.")
    rates: dict[str, int]


class StripeObject(Output):
    id: str
    kind: str
    name: str
    created: bool = Field(description="False if it was already there.")


class Difference(Output):
    tenant_id: str
    meter: str
    kind: str = Field(description="See the manual's page on Stripe.")
    amount_micros: int = Field(description="What Stripe lacks. Negative for what it has and the ledger does not.")
    detail: str
    batch_ids: list[str] = []
    needs_action: bool


class MeterTotals(Output):
    tenant_id: str
    meter: str
    ledger_micros: int
    stripe_micros: int


class Reconciliation(Output):
    object: Literal["reconciliation"] = "reconciliation"
    month: str
    totals: list[MeterTotals]
    differences: list[Difference]


class Batch(Output):
    id: str
    object: Literal["batch"] = "batch"
    tenant_id: str
    meter: str
    amount_micros: int
    status: str
