"""Converts between dollars, as people type and read them, and the API's micro-dollars (millionths of a dollar)."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated

import typer

from tunery.schemas.usage import in_dollars

# The API's rates are in micro-dollars for a million of a meter's units, and people use the units below. Each meter
# maps to its unit, and to the rate that equals one dollar in that unit. A month is taken to be 730 hours.
PRICES = {
    "input_tokens": ("$/M input", 1e6),
    "output_tokens": ("$/M output", 1e6),
    "training_seconds": ("$/h training", 1e12 / 3600),
    "dedicated_seconds": ("$/h dedicated", 1e12 / 3600),
    "storage_mb_hours": ("$/GB-month", 1e12 / 730_000),
}
PerMillion = Annotated[
    float | None, typer.Option(min=0, max=1e6, help="Charge this many dollars for a million tokens.")
]
Hourly = Annotated[float | None, typer.Option(min=0, max=1e6, help="Charge this many dollars for an hour.")]
LimitArgument = Annotated[str, typer.Argument(metavar="DOLLARS", help="Give an amount, or `none` to remove the limit.")]


def micros(text: str) -> int:
    """Parse dollars into micro-dollars. A comma is allowed only between thousands, since 1,50 could mean two things."""
    text = text.strip()
    if not re.fullmatch(r"\$?(([1-9]\d{0,2}(,\d{3})+|\d{1,9})(\.\d{0,6})?|\.\d{1,6})", text):
        raise typer.BadParameter(f"{text!r:.50} is not an amount of dollars, such as 25 or 0.50")
    return int(Decimal(text.lstrip("$").replace(",", "")).scaleb(6))


def limit(text: str | None) -> int | None:
    """Parse a budget or a cap into micro-dollars. The word "none" means no limit."""
    return None if text is None or text.strip().lower() == "none" else micros(text)


def format_limit(micros: int | None) -> str | None:
    """Format a budget or a cap as dollars, or return None if there is no limit."""
    return None if micros is None else in_dollars(micros)


def rates(*dollars: float | None) -> dict[str, int]:
    """Convert prices in dollars, in the order of `PRICES`, to the API's rates. A price of None is left out."""
    prices = {meter: price for meter, price in zip(PRICES, dollars, strict=False) if price is not None}
    if any(map(math.isnan, prices.values())):
        raise typer.BadParameter("a price must be a number")
    return {meter: round(price * PRICES[meter][1]) for meter, price in prices.items()}


def price(rates: Mapping[str, int], meter: str) -> str | None:
    """Format one meter's rate as dollars in that meter's unit, or return None if the meter has no rate."""
    if meter not in rates:
        return None
    return in_dollars(1e6 * round(rates[meter] / PRICES[meter][1], 4 if meter == "storage_mb_hours" else 6))


def prices(rates: Mapping[str, int]) -> str:
    """Format all the rates on one line, each with its unit, as in "$0.10/M input, $2.00/h training"."""
    return ", ".join(
        f"{price(rates, meter)}{unit.removeprefix('$')}" for meter, (unit, _) in PRICES.items() if meter in rates
    )
