"""`tunery usage`, and the commands of `tunery billing` that a tenant uses."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import typer

from tunery.cli import money
from tunery.cli.accounts import operator_billing
from tunery.cli.accounts.operator_billing import CsvFile, Month
from tunery.cli.options import command_group
from tunery.cli.output import (
    AsJson,
    Columns,
    dollars,
    local_time,
    print_json,
    say,
    show_key_totals,
    show_list,
    show_one,
    show_usage,
)
from tunery.schemas.billing import Account, Quote
from tunery.schemas.usage import Usage
from tunery.sdk.client import Tunery

app = command_group("Read statements, set spending caps and manage payment.")


_ACCOUNT: Columns[Account] = {
    "Month": lambda account: f"{account.month} (UTC)",
    "Spent": lambda account: dollars(account.spent_micros),
    "Your cap": lambda account: money.format_limit(account.monthly_cap_micros) or "none",
    "Operator's cap": lambda account: money.format_limit(account.operator_cap_micros),
    "This key's cap": lambda account: money.format_limit(account.key_cap_micros),
    "This key has spent": lambda account: (
        None if account.key_spent_micros is None else dollars(account.key_spent_micros)
    ),
    "Subscription": lambda account: account.subscription,
    "Suspension": lambda account: local_time(account.suspends_at),
    "Blocked": lambda account: account.blocked,
}
_QUOTE: Columns[Quote] = {
    "For": lambda quote: quote.model or "storage",
    "From": lambda quote: local_time(quote.effective_at) or "now",
    "Prices": lambda quote: money.prices(quote.rates),
}
_ADVICE = {
    "none": "To subscribe: tunery billing checkout",
    "cancelled": "To subscribe again: tunery billing checkout",
    "past_due": "A payment has failed. To settle it: tunery billing portal",
}


def usage(
    start: Annotated[datetime | None, typer.Option(help="Count usage from this local time.")] = None,
    end: Annotated[datetime | None, typer.Option(help="Count usage before this local time.")] = None,
    job: Annotated[str | None, typer.Option(help="Count only the job or evaluation with this id.")] = None,
    key: Annotated[str | None, typer.Option(help="Count only the key with this id.")] = None,
    as_json: AsJson = False,
    by: Annotated[list[str] | None, typer.Option(help="Group by day (in UTC), job or key. Repeat for more.")] = None,
    model: str | None = None,
    meter: Annotated[str | None, typer.Option(help="Count only this kind of usage, such as input_tokens.")] = None,
    month: Annotated[
        str | None, typer.Option(help="Count one month in UTC, such as 2026-03, instead of --start and --end.")
    ] = None,
    csv: CsvFile = None,
    key_totals: Annotated[
        bool, typer.Option("--key-totals", help="Give one total for each key, and no lines.")
    ] = False,
) -> None:
    """Show what you have used and what it costs."""
    if month and (start or end):
        raise typer.BadParameter("give --month or --start and --end, not both")
    if key_totals and set(by or []) - {"key"}:
        raise typer.BadParameter("give --key-totals or --by, not both")
    if month:
        try:
            start = datetime.strptime(month, "%Y-%m").replace(tzinfo=UTC)
            end = (start + timedelta(days=31)).replace(day=1)
        except (ValueError, OverflowError):
            raise typer.BadParameter("write the month as in 2026-03", param_hint="--month") from None
    options: dict[str, Any] = {
        "start": start,
        "end": end,
        "job_id": job,
        "key_id": key,
        "model": model,
        "meter": meter,
        "group_by": ["key"] if key_totals else by,
    }
    if csv:
        say(f"Saved to {Tunery().usage.export(csv, key_totals=key_totals, **options)}")
        return
    report = Tunery().usage.get(**options)
    if as_json:
        print_json(report)
    elif key_totals:
        show_key_totals(report)
    else:
        show_usage(report)


@app.command()
def status(as_json: AsJson = False) -> None:
    """Show this month's spending, the caps and the subscription."""
    account = Tunery().billing.get()
    show_one(account, _ACCOUNT, as_json)
    if advice := _ADVICE.get(account.subscription or ""):
        say(advice, stderr=True)


@app.command()
def cap(amount: money.LimitArgument, as_json: AsJson = False) -> None:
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
        bill = Tunery().billing.statement(month)
        say(f"{bill.tenant_name}, {bill.month} (UTC){'' if bill.final else ', so far'}\n", "bold")
        show_usage(Usage(data=bill.lines, total_micros=bill.total_micros))
        for adjustment in bill.adjustments:
            say(f"{local_time(adjustment.created_at)}  {dollars(adjustment.amount_micros)}  {adjustment.reason}")


@app.command()
def prices(as_json: AsJson = False) -> None:
    """List the prices that you pay now, and each change that is scheduled."""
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
