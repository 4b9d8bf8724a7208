"""`tunery usage`, and a tenant's part of `tunery billing`."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import typer

from tunery.cli import money
from tunery.cli.accounts import operator_billing
from tunery.cli.accounts.operator_billing import CsvFile, Month
from tunery.cli.output import AsJson, Columns, dollars, local_time, print_json, say, show_list, show_one, show_usage
from tunery.schemas import usage as amounts
from tunery.schemas.billing import Account, Quote
from tunery.schemas.usage import Usage
from tunery.sdk.client import Tunery

app = typer.Typer(help="Statements, caps and payment.", no_args_is_help=True)


def _cap(micros: int | None) -> str | None:
    return None if micros is None else amounts.in_dollars(micros)


_ACCOUNT: Columns[Account] = {
    "Month": lambda it: f"{it.month} (UTC)",
    "Spent": lambda it: dollars(it.spent_micros),
    "Your cap": lambda it: _cap(it.monthly_cap_micros) or "none",
    "Operator's cap": lambda it: _cap(it.operator_cap_micros),
    "Subscription": lambda it: it.subscription,
    "Suspension": lambda it: local_time(it.suspends_at),
    "Blocked": lambda it: it.blocked,
}
_QUOTE: Columns[Quote] = {
    "For": lambda it: it.model or "storage",
    "From": lambda it: local_time(it.effective_at) or "now",
    "Prices": lambda it: money.prices(it.rates),
}
_NEXT = {
    "none": "To subscribe: tunery billing checkout",
    "cancelled": "To subscribe again: tunery billing checkout",
    "past_due": "A payment has failed. To settle it: tunery billing portal",
}


def usage(
    start: Annotated[datetime | None, typer.Option(help="In local time, included.")] = None,
    end: Annotated[datetime | None, typer.Option(help="In local time, not included.")] = None,
    job: Annotated[str | None, typer.Option(help="Only this job's, or this evaluation's.")] = None,
    key: Annotated[str | None, typer.Option(help="Only what the key with this id used.")] = None,
    as_json: AsJson = False,
    by: Annotated[list[str] | None, typer.Option(help="day (in UTC), job or key. Repeat for more.")] = None,
    model: str | None = None,
    meter: str | None = None,
    month: Annotated[
        str | None, typer.Option(help="In place of --start and --end: a month of UTC, as in 2026-03.")
    ] = None,
    csv: CsvFile = None,
) -> None:
    """Show what you have used and what it costs."""
    if month and (start or end):
        raise typer.BadParameter("give --month or --start and --end, not both")
    if month:
        try:
            start = datetime.strptime(month, "%Y-%m").replace(tzinfo=UTC)
            end = (start + timedelta(days=31)).replace(day=1)
        except (ValueError, OverflowError):
            raise typer.BadParameter("write it as in 2026-03", param_hint="--month") from None
    options: dict[str, Any] = {
        "start": start,
        "end": end,
        "job_id": job,
        "key_id": key,
        "model": model,
        "meter": meter,
        "group_by": by,
    }
    if csv:
        say(f"Saved to {Tunery().usage.export(csv, **options)}")
    else:
        (print_json if as_json else show_usage)(Tunery().usage.get(**options))


@app.command()
def status(as_json: AsJson = False) -> None:
    """Show this month's spending, the caps and the subscription."""
    show_one(account := Tunery().billing.get(), _ACCOUNT, as_json)
    if advice := _NEXT.get(account.subscription or ""):
        say(advice, stderr=True)


@app.command()
def cap(amount: money.Limit, as_json: AsJson = False) -> None:
    """Set the most that the account may spend in a month."""
    show_one(Tunery().billing.set_cap(money.limit(amount)), _ACCOUNT, as_json)


@app.command()
def statement(month: Month = None, csv: CsvFile = None, as_json: AsJson = False) -> None:
    """Show a month's statement."""
    if csv:
        say(f"Saved to {Tunery().billing.export_statement(csv, month)}")
    elif as_json:
        print_json(Tunery().billing.statement(month))
    else:
        found = Tunery().billing.statement(month)
        say(f"{found.tenant_name}, {found.month} (UTC){'' if found.final else ', so far'}\n", "bold")
        show_usage(Usage(data=found.lines, total_micros=found.total_micros))
        for each in found.adjustments:
            say(f"{local_time(each.created_at)}  {dollars(each.amount_micros)}  {each.reason}")


@app.command()
def prices(as_json: AsJson = False) -> None:
    """List what you pay now, and each change that is to come."""
    show_list(Tunery().billing.prices(), _QUOTE, as_json, "")


@app.command()
def checkout() -> None:
    """Print a link to Stripe's page for starting a subscription."""
    say(Tunery().billing.checkout().url)


@app.command()
def portal() -> None:
    """Print a link to Stripe's page for invoices, the payment method and cancelling."""
    say(Tunery().billing.portal().url)


app.add_typer(operator_billing.app)
