"""What a tenant has used, and what it costs."""

from typing import Literal

from pydantic import Field

from tunery.schemas.base import Input, Output

Meter = Literal["input_tokens", "output_tokens", "training_seconds", "dedicated_seconds"]
END_OF_TIME = 2**40


class UsageFilter(Input):
    start_time: int = Field(0, ge=0, le=END_OF_TIME, description="Unix seconds, included.")
    end_time: int = Field(END_OF_TIME, ge=0, le=END_OF_TIME, description="Unix seconds, not included.")
    job_id: str | None = None
    key_id: str | None = None


class UsageLine(Output):
    meter: str
    model: str
    quantity: int
    amount_micros: int = Field(description="Millionths of a dollar.")


class Usage(Output):
    object: Literal["list"] = "list"
    data: list[UsageLine]
    has_more: bool = False
    total_micros: int
