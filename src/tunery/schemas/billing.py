"""Billing: a tenant's account and statements, and the operator's prices, adjustments and checks against Stripe."""

from typing import Annotated, Literal

from pydantic import Field

from tunery.schemas.base import MONTH, Input, Name, Output
from tunery.schemas.catalog import PriceChanges
from tunery.schemas.models import ProfileName, Rate
from tunery.schemas.usage import END_OF_TIME, Micros, UsageLine

Month = Annotated[str, Field(pattern=MONTH, description="A calendar month in UTC, such as 2026-03.")]


class CapChange(Input):
    monthly_cap_micros: Micros | None = Field(
        description="The most to spend in a month, in micro-dollars. Null removes the cap."
    )


class Account(Output):
    """A tenant's spending this month, its caps and its subscription."""

    object: Literal["billing.account"] = "billing.account"
    month: str
    spent_micros: int
    monthly_cap_micros: int | None = Field(
        description="The cap that you set. If the operator has also set one, the lower applies."
    )
    operator_cap_micros: int | None
    key_cap_micros: int | None = Field(None, description="The monthly cap of the key that made this request.")
    key_spent_micros: int | None = Field(None, description="What that key has spent this month, if it has a cap.")
    subscription: str | None = Field(
        description="none, active, past_due or cancelled. Null if the installation does not use Stripe."
    )
    suspends_at: int | None = Field(description="When spending stops, or stopped, because of a missing payment.")
    blocked: str | None = Field(description="The reason that nothing can be spent now. Null if spending is allowed.")


class Link(Output):
    url: str


class AdjustmentRequest(Input):
    """A credit or an extra charge that the operator adds to a tenant's bill."""

    amount_micros: int = Field(
        ge=-(10**15),
        le=10**15,
        strict=True,
        description="The amount to charge, in micro-dollars. A negative amount is a credit.",
    )
    reason: Name = Field(description="The reason, which the tenant sees on its statement.")
    job_id: Name | None = Field(None, description="The job or evaluation whose cost this corrects.")


class Adjustment(Output):
    id: str
    object: Literal["adjustment"] = "adjustment"
    created_at: int
    amount_micros: int
    reason: str
    job_id: str | None


class Statement(Output):
    """A tenant's bill for one month."""

    object: Literal["statement"] = "statement"
    tenant_id: str
    tenant_name: str
    month: str
    final: bool = Field(description="Whether the month is over, so that nothing more can be added to the statement.")
    lines: list[UsageLine]
    adjustments: list[Adjustment] = Field(description="The credits and charges that add up to the line `adjustments`.")
    total_micros: int


class Rates(PriceChanges):
    """The price of each meter, in micro-dollars per million units."""

    storage_mb_hours: Rate | None = None


class PriceRequest(Input):
    """An entry for the price book. If it names no model and no hardware profile, it applies to all models."""

    rates: Rates
    model: Name | None = Field(None, description="The base model to which the rates apply.")
    hardware_profile: ProfileName | None = None
    effective_at: int | None = Field(
        None, ge=0, le=END_OF_TIME, description="When the rates take effect, in Unix seconds. The default is now."
    )


class Price(Output):
    id: str
    object: Literal["price"] = "price"
    effective_at: int
    model: str | None
    hardware_profile: str | None
    rates: dict[str, int]


class Quote(Output):
    """The rates that a tenant pays for a base model, or for storage if `model` is null."""

    model: str | None
    effective_at: int | None = Field(description="When these rates take effect. Null for the rates that apply now.")
    rates: dict[str, int]


class StripeObject(Output):
    """An object that Tunery needs in Stripe, such as a meter or a price."""

    id: str
    kind: str
    name: str
    created: bool = Field(description="False if Stripe already had the object.")


class Difference(Output):
    """A difference between Tunery's ledger and Stripe's total, for one tenant and one meter."""

    tenant_id: str
    meter: str
    kind: str = Field(description="The cause of the difference. The manual's page on billing lists the causes.")
    amount_micros: int = Field(description="The amount that Stripe lacks. Negative if Stripe has more than the ledger.")
    detail: str
    batch_ids: list[str] = []
    needs_action: bool


class MeterTotals(Output):
    tenant_id: str
    meter: str
    ledger_micros: int
    stripe_micros: int


class Reconciliation(Output):
    """A comparison of one month of Tunery's ledger with Stripe's totals."""

    object: Literal["reconciliation"] = "reconciliation"
    month: str
    totals: list[MeterTotals]
    differences: list[Difference]


class Batch(Output):
    """A tenant's charges on one meter that are sent to Stripe together."""

    id: str
    object: Literal["batch"] = "batch"
    tenant_id: str
    meter: str
    amount_micros: int
    status: str


class OneOffInvoice(Output):
    """An invoice in Stripe for the part of a month that the end of a subscription left on no other invoice."""

    id: str = Field(description="Stripe's id for the invoice.")
    object: Literal["invoice"] = "invoice"
    tenant_id: str
    month: str
    amount_micros: int = Field(description="The amount due, after the customer's balance has been applied.")
    url: str | None = Field(description="Stripe's page on which the tenant pays.")


class LedgerArchive(Output):
    """A month of the ledger that is being moved to the blob store, or has been."""

    id: str = Field(description="The month, such as 2026-03.")
    object: Literal["ledger.archive"] = "ledger.archive"
    status: str = Field(description="archiving, archived, or waiting if some tenants' charges cannot be moved yet.")
    charges: int = Field(description="How many charges have been moved.")
    bytes: int = Field(description="The size of the archive's files.")
    waiting_for: dict[str, str] = Field(
        description="Why a tenant's charges cannot be moved yet, by the tenant's id. They are tried again every hour."
    )
