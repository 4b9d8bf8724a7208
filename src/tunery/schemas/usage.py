"""Usage reports, and helpers that write amounts of money and time for people to read.

A meter is something that is counted and billed, such as input tokens. Money is counted in micro-dollars.
"""

from decimal import Decimal
from typing import Annotated, Literal

from pydantic import Field, field_validator

from tunery.schemas.base import Input, Output

Meter = Literal["input_tokens", "output_tokens", "training_seconds", "dedicated_seconds", "storage_mb_hours"]
# The meter `adjustments` holds credits and corrections. Its unit is the micro-dollar, and it can be negative.
LedgerMeter = Meter | Literal["adjustments"]
Grouping = Literal["day", "job", "key"]
END_OF_TIME = 2**40  # the latest Unix time that a request may name
Micros = Annotated[int, Field(ge=0, le=10**15, strict=True, description="Millionths of a dollar.")]


def decimal_dollars(micros: int) -> Decimal:
    return Decimal(micros).scaleb(-6)


def duration(seconds: float) -> str:
    """Write a duration in seconds, minutes or hours, whichever reads best."""
    if seconds < 120:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.1f} hours"


def in_dollars(micros: float, figures: int = 18) -> str:
    """Write an amount as in "$1.50" or "$0.0004", with more than two decimal places only if it needs them.

    The amount is rounded to `figures` significant figures, but never more coarsely than to a cent.
    """
    digits = len(str(abs(round(micros))))
    micros = round(round(micros, max(-4, figures - digits)))
    dollars, fraction = divmod(abs(micros), 1_000_000)
    sign = "-" if micros < 0 else ""
    decimals = f"{fraction:06d}".rstrip("0")
    return f"{sign}${dollars:,}.{decimals:0<2}"


class UsageFilter(Input):
    start_time: int = Field(
        0, ge=0, le=END_OF_TIME, description="The start of the period, in Unix seconds (inclusive)."
    )
    end_time: int = Field(
        END_OF_TIME, ge=0, le=END_OF_TIME, description="The end of the period, in Unix seconds (exclusive)."
    )
    job_id: str | None = None
    key_id: str | None = None
    model: str | None = None
    meter: str | None = None
    group_by: list[Grouping] = Field(
        [], description="Divides the lines further. A report always has separate lines for each model and meter."
    )

    @field_validator("group_by", mode="before")
    @classmethod
    def _split_on_commas(cls, values: object) -> object:
        """Accept `day,key` as two groupings. Drop repeats, and `model` and `meter`, which always apply."""
        if not isinstance(values, list):
            return values
        words = [word.strip() for value in values for word in str(value).split(",")]
        return [word for word in dict.fromkeys(words) if word not in ("model", "meter", "")]


class UsageExport(UsageFilter):
    key_totals: bool = Field(False, description="Write one row for each key, with its total, instead of the lines.")


class UsageLine(Output):
    meter: str
    model: str = Field(description="Empty for storage and adjustments.")
    quantity: int
    amount_micros: int = Field(description="The cost, in millionths of a dollar.")
    day: str | None = Field(None, description="The day in UTC, such as 2026-03-31.")
    job_id: str | None = None
    key_id: str | None = None
    key_name: str | None = None
    key_ends_with: str | None = Field(None, description="The last four characters of the key's secret.")


class KeyTotal(Output):
    """The sum of a report's lines for one key."""

    key_id: str | None = Field(description="Null for what no key used, such as storage.")
    key_name: str | None
    key_ends_with: str | None
    amount_micros: int


class Usage(Output):
    object: Literal["list"] = "list"
    data: list[UsageLine]
    has_more: bool = False
    total_micros: int
    key_totals: list[KeyTotal] = Field([], description="If grouped by key, each key's total, largest first.")
