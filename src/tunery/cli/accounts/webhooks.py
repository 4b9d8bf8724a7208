"""`tunery webhooks`: the URLs to which the server posts an account's events."""

from typing import Annotated

import typer

from tunery.cli.options import command_group
from tunery.cli.output import DELETED, AsJson, Columns, Limit, local_time, print_json, say, show_list, show_one
from tunery.schemas.webhooks import Delivery, Webhook
from tunery.sdk.client import Tunery

app = command_group("Get notified when a job ends, pauses or raises an alarm, and when spending nears a limit.")

_WEBHOOK: Columns[Webhook] = {
    "Webhook": lambda webhook: webhook.id,
    "URL": lambda webhook: webhook.url,
    "Events": lambda webhook: ", ".join(webhook.events or ["all"]),
}
_DELIVERY: Columns[Delivery] = {
    "Event": lambda delivery: delivery.id,
    "Created": lambda delivery: local_time(delivery.created_at),
    "Type": lambda delivery: delivery.type,
    "Status": lambda delivery: delivery.status,
    "Tries": lambda delivery: delivery.tries,
    "Next try": lambda delivery: local_time(delivery.next_try_at),
    "Error": lambda delivery: delivery.error,
}


@app.command()
def create(
    url: str,
    event: Annotated[list[str] | None, typer.Option(help="Send only this type of event. Repeat for more.")] = None,
    as_json: AsJson = False,
) -> None:
    """Add a webhook and print its signing secret."""
    webhook = Tunery().webhooks.create(url, events=event or None)
    if as_json:
        print_json(webhook)
    else:
        say(f"The secret of {webhook.id} is shown only this once:", stderr=True)
        say(webhook.secret)


@app.command("list")
def list_webhooks(as_json: AsJson = False) -> None:
    """List webhooks, newest first."""
    show_list(Tunery().webhooks.list(), _WEBHOOK, as_json, "No webhooks yet. Add one with: tunery webhooks create")


@app.command()
def test(webhook_id: str) -> None:
    """Send a test event to a webhook."""
    delivery = Tunery().webhooks.test(webhook_id)
    say(f"{delivery.id} is on its way. To see how it went: tunery webhooks deliveries {webhook_id}")


@app.command()
def deliveries(webhook_id: str, limit: Limit = 20, as_json: AsJson = False) -> None:
    """List the events that were sent to a webhook, newest first."""
    show_list(Tunery().webhooks.deliveries(webhook_id, limit), _DELIVERY, as_json, "Nothing has been sent yet.")


@app.command()
def delete(webhook_id: str, as_json: AsJson = False) -> None:
    """Delete a webhook, and the events that are waiting to be sent to it."""
    show_one(Tunery().webhooks.delete(webhook_id), DELETED, as_json)
