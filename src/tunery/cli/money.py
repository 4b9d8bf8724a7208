"""Dollars, as people type and read them."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated

import typer

from tunery.schemas.usage import in_dollars

# For each meter: its heading, and the rate that is one dollar in the heading's unit. A month is 730 hours.
PRICES = {
    "input_tokens": ("$/M input", 1e6),
    "output_tokens": ("$/M output", 1e6),
    "training_seconds": ("$/h training", 1e12 / 3600),
    "dedicated_seconds": ("$/h dedicated", 1e12 / 3600),
    "storage_mb_hours": ("$/GB-month", 1e12 / 730_000),
}
PerMillion = Annotated[float | None, typer.Option(min=0, max=1e6, help="Dollars for a million tokens.")]
Hourly = Annotated[float | None, typer.Option(min=0, max=1e6, help="Dollars for an hour.")]
Limit = Annotated[str, typer.Argument(metavar="DOLLARS", help="Or `none`, to remove it.")]


def micros(text: str) -> int:
    """A comma is taken only between thousands, since 1,50 could mean two things."""
    if not re.fullmatch(r"\$?(([1-9]\d{0,2}(,\d{3})+|\d{1,9})(\.\d{0,6})?|\.\d{1,6})", text := text.strip()):
        raise typer.BadParameter(f"{text!r:.50} is not an amount of dollars, such as 25 or 0.50")
    return int(Decimal(text.lstrip("$").replace(",", "")).scaleb(6))


def limit(text: str | None) -> int | None:
    return None if text is None or text.strip().lower() == "none" else micros(text)


def rates(*dollars: float | None) -> dict[str, int]:
    """The prices are in the order of `PRICES`."""
    given = zip(PRICES.items(), dollars, strict=False)
    if any(price != price for price in dollars):
        raise typer.BadParameter("a price must be a number")
    return {meter: round(price * dollar) for (meter, (_, dollar)), price in given if price is not None}


def price(rates: Mapping[str, int], meter: str) -> str | None:
    if meter not in rates:
        return None
    return in_dollars(1e6 * round(rates[meter] / PRICES[meter][1], 4 if meter == "storage_mb_hours" else 6))


def prices(rates: Mapping[str, int]) -> str:
    return ", ".join(f"{price(rates, meter)}{unit[1:]}" for meter, (unit, _) in PRICES.items() if meter in rates)
