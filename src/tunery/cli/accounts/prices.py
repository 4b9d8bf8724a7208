"""`tunery prices`: the operator's price book, which overrides the catalog's prices from given times."""

from datetime import UTC, datetime
from typing import Annotated, Literal

import typer

from tunery.cli import money
from tunery.cli.operator import operator
from tunery.cli.options import command_group
from tunery.cli.output import DELETED, AsJson, Columns, show_list, show_one
from tunery.schemas.billing import Price

app = command_group("For operators: manage the price book, which holds every change of price.")

_PRICE: Columns[Price] = {
    "Price": lambda price: price.id,
    "From": lambda price: datetime.fromtimestamp(price.effective_at, UTC).strftime("%Y-%m-%d %H:%M:%S UTC"),
    "Model": lambda price: price.model or "all",
    "Hardware": lambda price: price.hardware_profile or "all",
    "Prices": lambda price: money.prices(price.rates),
}


@app.command("set")
def set_price(
    model: Annotated[str | None, typer.Option(help="Apply the prices only to this base model.")] = None,
    hardware: Annotated[
        Literal["cpu", "gpu"] | None, typer.Option(help="Apply the prices only to this hardware profile.")
    ] = None,
    start: Annotated[
        datetime | None,
        typer.Option("--from", help="Apply the prices from this time, in UTC like billing months.", show_default="now"),
    ] = None,
    input_price: money.PerMillion = None,
    output_price: money.PerMillion = None,
    training_price: money.Hourly = None,
    dedicated_price: money.Hourly = None,
    storage_price: Annotated[
        float | None, typer.Option(min=0, max=1e6, help="Charge this many dollars for storing a gigabyte for a month.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Change prices, from now or from a later time. Prices that you omit stay as they are."""
    rates = money.rates(input_price, output_price, training_price, dedicated_price, storage_price)
    price = operator().prices.set(
        rates, model=model, hardware_profile=hardware, effective_at=start and start.replace(tzinfo=UTC)
    )
    show_one(price, _PRICE, as_json)


@app.command("list")
def list_prices(as_json: AsJson = False) -> None:
    """List the price book, latest first."""
    show_list(operator().prices.list(), _PRICE, as_json, "The price book is empty, so the catalog's prices hold.")


@app.command()
def delete(price_id: str, as_json: AsJson = False) -> None:
    """Withdraw a price that has yet to take effect."""
    show_one(operator().prices.delete(price_id), DELETED, as_json)
