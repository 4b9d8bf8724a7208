"""`tunery pools`: an operator's view of the replicas that serve each model, and of those that train on it."""

from collections import Counter
from typing import Annotated, cast

import typer

from tunery.cli.operator import operator
from tunery.cli.options import AdapterName, command_group
from tunery.cli.output import AsJson, Columns, say, show_list, show_one
from tunery.schemas.deployments import Pool, ReplicaStatus
from tunery.schemas.models import BaseBits
from tunery.schemas.training_pools import TrainingPool, TrainingReplica

app = command_group("For operators: manage the pools of replicas that serve each model, and that train on it.")


def _state(replica: ReplicaStatus | TrainingReplica) -> str:
    is_for_one_job = isinstance(replica, TrainingReplica) and not replica.shared
    return f"{replica.status} for one job" if is_for_one_job else replica.status


def _replicas(pool: Pool | TrainingPool) -> str:
    counts = Counter(map(_state, pool.replicas))
    return ", ".join(f"{count} {status}" for status, count in counts.items()) or "none"


def _problem(pool: Pool | TrainingPool) -> str | None:
    waits = (f"waiting for {replica.waiting_for}" for replica in pool.replicas if replica.waiting_for)
    return pool.error or next(waits, None)


def _busy(pool: TrainingPool) -> str | None:
    """Return the share of their time in which the pool's present replicas have worked for a job."""
    ready = sum(replica.ready_seconds for replica in pool.replicas)
    busy = sum(replica.busy_seconds for replica in pool.replicas)
    return f"{min(1, busy / ready):.0%}" if ready else None


_POOL: Columns[Pool] = {
    "Pool": lambda pool: pool.id,
    "Replicas": _replicas,
    "Range": lambda pool: f"{pool.min_replicas} to {pool.max_replicas}",
    "Requests": lambda pool: pool.requests,
    "Loaded": lambda pool: len({adapter for replica in pool.replicas for adapter in replica.adapters}),
    "Pinned": lambda pool: len(pool.pinned),
    "Error": _problem,
}
_TRAINING_POOL: Columns[TrainingPool] = {
    "Training pool": lambda pool: pool.id,
    "Replicas": _replicas,
    "Range": lambda pool: f"{pool.min_replicas} to {pool.max_replicas}",
    "GPUs": lambda pool: sum(replica.gpus for replica in pool.replicas),
    "Jobs": lambda pool: sum(len(replica.jobs) for replica in pool.replicas),
    "Waiting": lambda pool: pool.waiting_jobs,
    "Busy": _busy,
    "Error": _problem,
}


@app.command("list")
def list_pools(
    as_json: AsJson = False,
    training: Annotated[bool, typer.Option("--training", help="List only the training pools.")] = False,
) -> None:
    """List pools, with their replicas and load. --json gives the serving pools, or with --training the others."""
    client = operator()
    if not training:
        show_list(client.pools.list(), _POOL, as_json, "No serving pools yet. A model's first request starts one.")
        if as_json:
            return
        say("")
    if_empty = "No training pools yet. A model's first job starts one."
    pools = list(client.training_pools.list())
    show_list(pools, _TRAINING_POOL, as_json, if_empty)
    for pool in [] if as_json else pools:
        for layout in dict.fromkeys(replica.layout for replica in pool.replicas if replica.layout):
            say(f"{pool.id}: {layout}")


@app.command()
def scale(
    model: Annotated[str, typer.Argument(help="Give a base model, or a shared pool's id.")],
    min_replicas: int | None = None,
    max_replicas: int | None = None,
    as_json: AsJson = False,
    training: Annotated[bool, typer.Option("--training", help="Scale the model's training pool.")] = False,
    base_bits: Annotated[
        int | None, typer.Option(help="With --training, scale the pool of jobs that hold the model in 4 or 8 bits.")
    ] = None,
) -> None:
    """Set a shared pool's minimum and maximum number of replicas."""
    if training or model.startswith("training:"):
        bits = cast(BaseBits | None, base_bits)  # the server refuses any other number
        pool = operator().training_pools.scale(
            model, min_replicas=min_replicas, max_replicas=max_replicas, base_bits=bits
        )
        show_one(pool, _TRAINING_POOL, as_json)
        return
    if base_bits is not None:
        raise typer.BadParameter("--base-bits chooses a training pool, so give --training too")
    show_one(operator().pools.scale(model, min_replicas=min_replicas, max_replicas=max_replicas), _POOL, as_json)


@app.command()
def pin(adapter: AdapterName, as_json: AsJson = False) -> None:
    """Keep an adapter loaded on every replica, and keep its pool running."""
    show_one(operator().pools.pin(adapter), _POOL, as_json)


@app.command()
def unpin(adapter: AdapterName, as_json: AsJson = False) -> None:
    """Let an adapter be evicted again."""
    show_one(operator().pools.unpin(adapter), _POOL, as_json)
