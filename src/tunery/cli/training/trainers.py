"""`tunery trainers`."""

import typer

from tunery.cli.output import DELETED, AsJson, Columns, Limit, show_list, show_one
from tunery.schemas.trainers import Trainer
from tunery.sdk.client import Tunery

app = typer.Typer(help="Adapters that learn from episodes which your own code plays.", no_args_is_help=True)

_TRAINER: Columns[Trainer] = {
    "Trainer": lambda it: it.id,
    "Model": lambda it: it.model,
    "Step": lambda it: it.step,
    "Status": lambda it: it.status,
    "Job": lambda it: it.job_id,
}


@app.command("list")
def list_trainers(limit: Limit = 20, as_json: AsJson = False) -> None:
    """List trainers, newest first."""
    show_list(Tunery().trainers.list(limit), _TRAINER, as_json, "None yet. The SDK and ART's client make them.")


@app.command()
def get(trainer: str, as_json: AsJson = False) -> None:
    """Show a trainer, and its latest checkpoint's own name."""
    show_one(Tunery().trainers.get(trainer), {**_TRAINER, "Checkpoint": lambda it: it.checkpoint}, as_json)


@app.command()
def delete(trainer: str, as_json: AsJson = False) -> None:
    """Stop a trainer and free its name. Its checkpoints stay usable."""
    show_one(Tunery().trainers.delete(trainer), DELETED, as_json)
