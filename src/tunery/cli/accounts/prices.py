"""`tunery prices`."""

from datetime import UTC, datetime
from typing import Annotated, Literal

import typer

from tunery.cli import money
from tunery.cli.operator import operator
from tunery.cli.output import DELETED, AsJson, Columns, show_list, show_one
from tunery.schemas.billing import Price

app = typer.Typer(help="For operators: the price book.", no_args_is_help=True)

_PRICE: Columns[Price] = {
    "Price": lambda it: it.id,
    "From": lambda it: datetime.fromtimestamp(it.effective_at, UTC).strftime("%Y-%m-%d %H:%M:%S UTC"),
    "Model": lambda it: it.model or "all",
    "Hardware": lambda it: it.hardware_profile or "all",
    "Prices": lambda it: money.prices(it.rates),
}


@app.command("set")
def set_price(
    model: Annotated[str | None, typer.Option(help="Only for this base model.")] = None,
    hardware: Annotated[Literal["cpu", "gpu"] | None, typer.Option(help="Only on this hardware profile.")] = None,
    start: Annotated[datetime | None, typer.Option("--from", help="In UTC, as months are.", show_default="now")] = None,
    input_price: money.PerMillion = None,
    output_price: money.PerMillion = None,
    training_price: money.Hourly = None,
    dedicated_price: money.Hourly = None,
    storage_price: Annotated[
        float | None, typer.Option(min=0, max=1e6, help="Dollars for a gigabyte and a month.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Change prices, from now or from a later time. What is left out stays as it is."""
    rates = money.rates(input_price, output_price, training_price, dedicated_price, storage_price)
    made = operator().prices.set(
        rates, model=model, hardware_profile=hardware, effective_at=start and start.replace(tzinfo=UTC)
    )
    show_one(made, _PRICE, as_json)


@app.command("list")
def list_prices(as_json: AsJson = False) -> None:
    """List the price book, latest first."""
    show_list(operator().prices.list(), _PRICE, as_json, "The price book is empty, so the catalog's prices hold.")


@app.command()
def delete(price_id: str, as_json: AsJson = False) -> None:
    """Withdraw a price that has yet to take effect."""
    show_one(operator().prices.delete(price_id), DELETED, as_json)
