"""`tunery pools`: an operator's view of the replicas that serve each model."""

from collections import Counter
from typing import Annotated

import typer

from tunery.cli.operator import operator
from tunery.cli.options import AdapterName, command_group
from tunery.cli.output import AsJson, Columns, show_list, show_one
from tunery.schemas.deployments import Pool

app = command_group("For operators: manage the pools of replicas that serve each model.")


def _replicas(pool: Pool) -> str:
    counts = Counter(replica.status for replica in pool.replicas)
    return ", ".join(f"{count} {status}" for status, count in counts.items()) or "none"


_POOL: Columns[Pool] = {
    "Pool": lambda pool: pool.id,
    "Replicas": _replicas,
    "Range": lambda pool: f"{pool.min_replicas} to {pool.max_replicas}",
    "Requests": lambda pool: pool.requests,
    "Loaded": lambda pool: len({adapter for replica in pool.replicas for adapter in replica.adapters}),
    "Pinned": lambda pool: len(pool.pinned),
    "Error": lambda pool: (
        pool.error
        or next((f"waiting for {replica.waiting_for}" for replica in pool.replicas if replica.waiting_for), None)
    ),
}


@app.command("list")
def list_pools(as_json: AsJson = False) -> None:
    """List pools, with their replicas and load."""
    show_list(operator().pools.list(), _POOL, as_json, "No pools yet. A model's first request starts one.")


@app.command()
def scale(
    model: Annotated[str, typer.Argument(help="Give a base model, or a shared pool's id.")],
    min_replicas: int | None = None,
    max_replicas: int | None = None,
    as_json: AsJson = False,
) -> None:
    """Set a shared pool's minimum and maximum number of replicas."""
    show_one(operator().pools.scale(model, min_replicas=min_replicas, max_replicas=max_replicas), _POOL, as_json)


@app.command()
def pin(adapter: AdapterName, as_json: AsJson = False) -> None:
    """Keep an adapter loaded on every replica, and keep its pool running."""
    show_one(operator().pools.pin(adapter), _POOL, as_json)


@app.command()
def unpin(adapter: AdapterName, as_json: AsJson = False) -> None:
    """Let an adapter be evicted again."""
    show_one(operator().pools.unpin(adapter), _POOL, as_json)
