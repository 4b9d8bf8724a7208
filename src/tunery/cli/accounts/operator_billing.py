"""The operator's part of `tunery billing`."""

from pathlib import Path
from typing import Annotated

import typer

from tunery.cli import money
from tunery.cli.accounts.access import TenantName
from tunery.cli.operator import operator
from tunery.cli.output import AsJson, Columns, dollars, print_json, say, show_list, show_one
from tunery.schemas.billing import Adjustment, Difference, MeterTotals, Statement, StripeObject
from tunery.sdk.errors import APIError

app = typer.Typer()

Month = Annotated[str | None, typer.Argument(help="As in 2026-03, in UTC.", show_default="this month")]
CsvFile = Annotated[Path | None, typer.Option("--csv", help="Save it to this file.")]
Amount = Annotated[str, typer.Argument(metavar="DOLLARS")]
Reason = Annotated[str, typer.Option(help="The tenant sees it on its statement.")]
ForJob = Annotated[str | None, typer.Option(help="The job that it corrects.")]

_ADJUSTMENT: Columns[Adjustment] = {
    "Id": lambda it: it.id,
    "Amount": lambda it: dollars(it.amount_micros),
    "Reason": lambda it: it.reason,
}
_STATEMENT: Columns[Statement] = {
    "Tenant": lambda it: it.tenant_id,
    "Total": lambda it: dollars(it.total_micros),
    "Name": lambda it: it.tenant_name,
}
_OBJECT: Columns[StripeObject] = {
    "Kind": lambda it: it.kind,
    "Name": lambda it: it.name,
    "Id": lambda it: it.id,
    "Status": lambda it: "created" if it.created else "already there",
}
_TOTALS: Columns[MeterTotals] = {
    "Tenant": lambda it: it.tenant_id,
    "Meter": lambda it: it.meter,
    "Ledger": lambda it: dollars(it.ledger_micros),
    "Stripe": lambda it: dollars(it.stripe_micros),
}
_DIFFERENCE: Columns[Difference] = {
    "Tenant": lambda it: it.tenant_id,
    "Meter": lambda it: it.meter,
    "Difference": lambda it: it.kind + " (!)" * it.needs_action,
    "Amount": lambda it: dollars(it.amount_micros),
    "Detail": lambda it: " ".join([it.detail, *it.batch_ids]),
}


@app.command()
def credit(tenant: TenantName, amount: Amount, reason: Reason, job: ForJob = None, as_json: AsJson = False) -> None:
    """For operators: take an amount off a tenant's bill."""
    show_one(operator().billing.adjust(tenant, -money.micros(amount), reason, job_id=job), _ADJUSTMENT, as_json)


@app.command()
def charge(tenant: TenantName, amount: Amount, reason: Reason, job: ForJob = None, as_json: AsJson = False) -> None:
    """For operators: add an amount to a tenant's bill."""
    show_one(operator().billing.adjust(tenant, money.micros(amount), reason, job_id=job), _ADJUSTMENT, as_json)


@app.command()
def statements(month: Month = None, csv: CsvFile = None, as_json: AsJson = False) -> None:
    """For operators: list every tenant's statement."""
    if csv:
        say(f"Saved to {operator().billing.export_statements(csv, month)}")
    else:
        show_list(operator().billing.statements(month), _STATEMENT, as_json, "Nothing was used in that month.")


@app.command()
def setup(as_json: AsJson = False) -> None:
    """For operators: create Stripe's meters, products, prices and portal. It is safe to repeat."""
    show_list(operator().billing.setup(), _OBJECT, as_json, "")


@app.command()
def reconcile(
    month: Month = None,
    tenant: Annotated[str | None, typer.Option(help="Only this one.")] = None,
    as_json: AsJson = False,
) -> None:
    """For operators: compare the ledger with Stripe's summaries, and name each difference."""
    report = operator().billing.reconcile(month, tenant=tenant)
    if as_json:
        print_json(report)
    else:
        show_list(report.totals, _TOTALS, False, "Nothing was used in that month.")
        say("")
        show_list(report.differences, _DIFFERENCE, False, "Stripe matches the ledger.")
    if needing := sum(each.needs_action for each in report.differences):
        say(f"{needing} marked (!) need action. To send a batch again: tunery billing resend ID", "yellow", stderr=True)
        raise typer.Exit(6)


@app.command()
def resend(batch_ids: list[str]) -> None:
    """For operators: send batches to Stripe again. One that Stripe is not short of is refused."""
    refused = False
    for batch_id in batch_ids:
        try:
            say(f"{batch_id}: {dollars(operator().billing.resend(batch_id).amount_micros)} will be sent.")
        except APIError as error:
            if error.status not in (404, 409):
                raise
            refused = True
            say(error.message, "red", stderr=True)
    raise typer.Exit(int(refused))
