"""What a tenant has used, and what it costs."""

from decimal import Decimal
from typing import Annotated, Literal

from pydantic import Field, field_validator

from tunery.schemas.base import Input, Output

Meter = Literal["input_tokens", "output_tokens", "training_seconds", "dedicated_seconds", "storage_mb_hours"]
# Credits and corrections count micro-dollars, and can be negative.
LedgerMeter = Meter | Literal["adjustments"]
Grouping = Literal["day", "job", "key"]
END_OF_TIME = 2**40
Micros = Annotated[int, Field(ge=0, le=10**15, strict=True, description="Millionths of a dollar.")]


def decimal_dollars(micros: int) -> Decimal:
    return Decimal(micros).scaleb(-6)


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.1f} hours"


def in_dollars(micros: float, figures: int = 18) -> str:
    """For a sentence: whole cents, or as many places as the amount needs, up to so many significant figures."""
    micros = round(micros, max(-4, figures - len(str(abs(round(micros))))))
    whole, part = divmod(abs(round(micros)), 1_000_000)
    return f"{'-' * (round(micros) < 0)}${whole:,}.{f'{part:06d}'.rstrip('0'):0<2}"


class UsageFilter(Input):
    start_time: int = Field(0, ge=0, le=END_OF_TIME, description="Unix seconds, included.")
    end_time: int = Field(END_OF_TIME, ge=0, le=END_OF_TIME, description="Unix seconds, not included.")
    job_id: str | None = None
    key_id: str | None = None
    model: str | None = None
    meter: str | None = None
    group_by: list[Grouping] = Field([], description="Lines are always by model and meter. These divide them further.")

    @field_validator("group_by", mode="before")
    @classmethod
    def _commas(cls, given: object) -> object:
        words = [word.strip() for each in given for word in str(each).split(",")] if isinstance(given, list) else None
        return given if words is None else [word for word in dict.fromkeys(words) if word not in ("model", "meter", "")]


class UsageLine(Output):
    meter: str
    model: str = Field(description="Empty for storage and adjustments.")
    quantity: int
    amount_micros: int = Field(description="Millionths of a dollar.")
    day: str | None = Field(None, description="In UTC, as in 2026-03-31.")
    job_id: str | None = None
    key_id: str | None = None
    key_name: str | None = None


class Usage(Output):
    object: Literal["list"] = "list"
    data: list[UsageLine]
    has_more: bool = False
    total_micros: int
