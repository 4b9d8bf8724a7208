"""`tunery webhooks`."""

from typing import Annotated

import typer

from tunery.cli.output import DELETED, AsJson, Columns, Limit, local_time, print_json, say, show_list, show_one
from tunery.schemas.webhooks import Delivery, Webhook
from tunery.sdk.client import Tunery

app = typer.Typer(help="Hear of job ends, pauses, alarms and spending.", no_args_is_help=True)

_WEBHOOK: Columns[Webhook] = {
    "Webhook": lambda it: it.id,
    "URL": lambda it: it.url,
    "Events": lambda it: ", ".join(it.events or ["all"]),
}
_DELIVERY: Columns[Delivery] = {
    "Event": lambda it: it.id,
    "Created": lambda it: local_time(it.created_at),
    "Type": lambda it: it.type,
    "Status": lambda it: it.status,
    "Tries": lambda it: it.tries,
    "Next try": lambda it: local_time(it.next_try_at),
    "Error": lambda it: it.error,
}


@app.command()
def create(
    url: str,
    event: Annotated[list[str] | None, typer.Option(help="Only this type. Repeat for more.")] = None,
    as_json: AsJson = False,
) -> None:
    """Add a webhook and print its signing secret."""
    made = Tunery().webhooks.create(url, events=event or None)
    if as_json:
        print_json(made)
    else:
        say(f"The secret of {made.id} is shown only this once:", stderr=True)
        say(made.secret)


@app.command("list")
def list_webhooks(as_json: AsJson = False) -> None:
    """List webhooks, newest first."""
    show_list(Tunery().webhooks.list(), _WEBHOOK, as_json, "No webhooks yet. Add one with: tunery webhooks create")


@app.command()
def test(webhook_id: str) -> None:
    """Send it a test event."""
    say(
        f"{Tunery().webhooks.test(webhook_id).id} is on its way. To see how it went: "
        f"tunery webhooks deliveries {webhook_id}"
    )


@app.command()
def deliveries(webhook_id: str, limit: Limit = 20, as_json: AsJson = False) -> None:
    """List the events that were sent to it, newest first."""
    show_list(Tunery().webhooks.deliveries(webhook_id, limit), _DELIVERY, as_json, "Nothing has been sent yet.")


@app.command()
def delete(webhook_id: str, as_json: AsJson = False) -> None:
    """Delete a webhook, and what waits for it."""
    show_one(Tunery().webhooks.delete(webhook_id), DELETED, as_json)
