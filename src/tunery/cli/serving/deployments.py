"""`tunery deployments`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tunery.cli.output import (
    DELETED,
    AsJson,
    Columns,
    Limit,
    dollars,
    print_json,
    print_table,
    say,
    show_list,
    show_one,
)
from tunery.schemas.deployments import Comparison, Deployment
from tunery.sdk.client import Tunery
from tunery.sdk.errors import DeploymentFailedError
from tunery.sdk.helpers.comparison import PROMPT

app = typer.Typer(help="Merged models on replicas of their own, for the lowest latency.", no_args_is_help=True)

Which = Annotated[str, typer.Argument(help="Its id or its model's name.")]

_SUMMARY: Columns[Deployment] = {
    "Deployment": lambda it: it.id,
    "Status": lambda it: it.status,
    "Replicas": lambda it: f"{it.ready_replicas} ready, of {it.min_replicas} to {it.max_replicas}",
    "Model": lambda it: it.model,
}
_DETAIL: Columns[Deployment] = {
    **_SUMMARY,
    "Made from": lambda it: it.source_model,
    "Precision": lambda it: it.precision,
    "Check": lambda it: (
        it.check
        and f"the adapter moves log-probabilities by {it.check.update:.2g}; the merge is {it.check.error:.2g} from it"
    ),
    "Waiting for": lambda it: it.waiting_for,
    "Error": lambda it: it.error.message if it.error else None,
}
_PROGRESS = {"merging": "Merging, and checking the result against the adapter.", "starting": "Starting its engine."}


@app.command()
def create(
    model: str,
    min_replicas: Annotated[int | None, typer.Option(help="With 0 it stops when idle.", show_default="1")] = None,
    max_replicas: Annotated[int | None, typer.Option(show_default="1, or the minimum")] = None,
    precision: Literal["auto", "float32", "float16", "bfloat16"] = "auto",
    wait: Annotated[bool, typer.Option(help="Follow it until it is ready.")] = True,
    as_json: AsJson = False,
) -> None:
    """Merge a model and serve it from its own replicas. Each is billed by the second until you delete it."""
    client = Tunery()
    made = client.deployments.create(model, min_replicas=min_replicas, max_replicas=max_replicas, precision=precision)
    try:
        show_one(client.deployments.wait(made, on_change=_show_progress) if wait else made, _DETAIL, as_json)
    except DeploymentFailedError as failure:
        if as_json:
            print_json(failure.deployment)
        raise
    except KeyboardInterrupt:
        say(f"It goes on, and will be billed. To stop it: tunery deployments delete {made.id}", stderr=True)
        raise


@app.command("list")
def list_deployments(limit: Limit = 100, as_json: AsJson = False) -> None:
    """List deployments, newest first."""
    show_list(Tunery().deployments.list(limit), _SUMMARY, as_json, "None yet. Make one with: tunery deployments create")


@app.command()
def get(deployment: Which, as_json: AsJson = False) -> None:
    """Show a deployment."""
    show_one(Tunery().deployments.get(deployment), _DETAIL, as_json)


@app.command()
def scale(
    deployment: Which, min_replicas: int | None = None, max_replicas: int | None = None, as_json: AsJson = False
) -> None:
    """Set its fewest and its most replicas."""
    scaled = Tunery().deployments.scale(deployment, min_replicas=min_replicas, max_replicas=max_replicas)
    show_one(scaled, _DETAIL, as_json)


@app.command()
def compare(
    deployment: Which,
    prompt: Annotated[str, typer.Option(help="Use one like your product's.")] = PROMPT,
    requests: Annotated[int, typer.Option(min=1, help="For each side. They are billed as usual.")] = 20,
    max_tokens: int = 32,
    as_json: AsJson = False,
) -> None:
    """Measure its latency and price beside the same model's on the shared pool."""
    say(f"Sending {requests} requests to each side, in turn.", stderr=True)
    found = Tunery().deployments.compare(deployment, prompt, requests=requests, max_tokens=max_tokens)
    (print_json if as_json else _show_comparison)(found)


@app.command()
def download(deployment: Which, folder: Path) -> None:
    """Save the merged weights as a folder that transformers and vLLM load."""
    say(f"Saved to {Tunery().deployments.download(deployment, folder)}")


@app.command()
def delete(deployment: Which, as_json: AsJson = False) -> None:
    """Stop a deployment and its billing. The adapter stays."""
    show_one(Tunery().deployments.delete(deployment), DELETED, as_json)


def _show_progress(deployment: Deployment) -> None:
    if deployment.status in _PROGRESS:
        say(_PROGRESS[deployment.status], stderr=True)


def _show_comparison(found: Comparison) -> None:
    rows = []
    for measure in ("first_token_p50", "first_token_p99", "between_tokens_p50", "between_tokens_p99"):
        shared, merged = getattr(found.shared, measure), getattr(found.merged, measure)
        if shared and merged:
            label = measure.replace("_", " ").capitalize()
            rows.append((label, f"{shared:.1f} ms", f"{merged:.1f} ms", f"{merged / shared - 1:+.0%}"))
    per_request = f"{dollars(found.shared_micros_per_1000_requests)} for 1,000 requests"
    rows.append(("Price", per_request, f"{dollars(found.merged_micros_per_replica_hour)} a replica-hour", ""))
    print_table(["", "Shared", "Merged", "Change"], rows)
    if found.break_even_requests_per_hour:
        say(f"\nOne replica is cheaper above {found.break_even_requests_per_hour:,} such requests an hour.")
