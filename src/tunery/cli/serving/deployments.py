"""`tunery deployments`: adapters that are merged into their base models and served from replicas of their own."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tunery.cli.options import command_group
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

app = command_group("Serve a merged model from replicas of its own, for the lowest latency.")

DeploymentName = Annotated[str, typer.Argument(help="Give the deployment's id or its model's name.")]

_SUMMARY: Columns[Deployment] = {
    "Deployment": lambda deployment: deployment.id,
    "Status": lambda deployment: deployment.state or deployment.status,
    "Replicas": lambda deployment: (
        f"{deployment.ready_replicas} ready, of {deployment.min_replicas} to {deployment.max_replicas}"
    ),
    "Model": lambda deployment: deployment.model,
}
_DETAIL: Columns[Deployment] = {
    **_SUMMARY,
    "Made from": lambda deployment: deployment.source_model,
    "Precision": lambda deployment: deployment.precision,
    "Check": lambda deployment: (
        deployment.check
        and f"the merged model's log-probabilities differ from the adapter's by {deployment.check.error:.2g}, "
        f"and the adapter's from the base model's by {deployment.check.update:.2g}"
    ),
    "Waiting for": lambda deployment: None if deployment.stop_reason else deployment.waiting_for,
    "Reason": lambda deployment: deployment.stop_reason and deployment.stop_reason.message,
    "Error": lambda deployment: deployment.error and deployment.error.message,
}
_PROGRESS = {"merging": "Merging, and checking the result against the adapter.", "starting": "Starting its engine."}


@app.command()
def create(
    model: str,
    min_replicas: Annotated[
        int | None, typer.Option(help="With 0, the deployment stops when it is idle.", show_default="1")
    ] = None,
    max_replicas: Annotated[int | None, typer.Option(show_default="1, or the minimum")] = None,
    precision: Literal["auto", "float32", "float16", "bfloat16"] = "auto",
    wait: Annotated[bool, typer.Option(help="Follow the deployment until it is ready.")] = True,
    as_json: AsJson = False,
) -> None:
    """Merge a model and serve it from its own replicas. Replicas are billed by the second until you delete it."""
    client = Tunery()
    deployment = client.deployments.create(
        model, min_replicas=min_replicas, max_replicas=max_replicas, precision=precision
    )
    try:
        if wait:
            deployment = client.deployments.wait(deployment, on_change=_show_progress)
        show_one(deployment, _DETAIL, as_json)
    except DeploymentFailedError as failure:
        if as_json:
            print_json(failure.deployment)
        raise
    except KeyboardInterrupt:
        say(
            f"The deployment is still starting, and will be billed. "
            f"To stop it: tunery deployments delete {deployment.id}",
            stderr=True,
        )
        raise


@app.command("list")
def list_deployments(limit: Limit = 100, as_json: AsJson = False) -> None:
    """List deployments, newest first."""
    show_list(Tunery().deployments.list(limit), _SUMMARY, as_json, "None yet. Make one with: tunery deployments create")


@app.command()
def get(deployment: DeploymentName, as_json: AsJson = False) -> None:
    """Show a deployment."""
    show_one(Tunery().deployments.get(deployment), _DETAIL, as_json)


@app.command()
def scale(
    deployment: DeploymentName,
    min_replicas: int | None = None,
    max_replicas: int | None = None,
    as_json: AsJson = False,
) -> None:
    """Set a deployment's minimum and maximum number of replicas."""
    scaled = Tunery().deployments.scale(deployment, min_replicas=min_replicas, max_replicas=max_replicas)
    show_one(scaled, _DETAIL, as_json)


@app.command()
def compare(
    deployment: DeploymentName,
    prompt: Annotated[str, typer.Option(help="Send this prompt. Use one that is like your product's.")] = PROMPT,
    requests: Annotated[
        int, typer.Option(min=1, help="Send this many billed requests each to the deployment and the shared pool.")
    ] = 20,
    max_tokens: int = 32,
    as_json: AsJson = False,
) -> None:
    """Measure a deployment's latency and price against those of the same model on the shared pool."""
    say(f"Sending {requests} requests to each side, in turn.", stderr=True)
    comparison = Tunery().deployments.compare(deployment, prompt, requests=requests, max_tokens=max_tokens)
    (print_json if as_json else _show_comparison)(comparison)


@app.command()
def download(deployment: DeploymentName, folder: Path) -> None:
    """Save the merged weights as a folder that transformers and vLLM load."""
    say(f"Saved to {Tunery().deployments.download(deployment, folder)}")


@app.command()
def delete(deployment: DeploymentName, as_json: AsJson = False) -> None:
    """Stop a deployment and its billing. The adapter stays."""
    show_one(Tunery().deployments.delete(deployment), DELETED, as_json)


def _show_progress(deployment: Deployment) -> None:
    if deployment.status in _PROGRESS:
        say(_PROGRESS[deployment.status], stderr=True)


def _show_comparison(comparison: Comparison) -> None:
    rows = []
    for measure in ("first_token_p50", "first_token_p99", "between_tokens_p50", "between_tokens_p99"):
        shared = getattr(comparison.shared, measure)
        merged = getattr(comparison.merged, measure)
        if shared and merged:
            label = measure.replace("_", " ").capitalize()
            rows.append((label, f"{shared:.1f} ms", f"{merged:.1f} ms", f"{merged / shared - 1:+.0%}"))
    per_request = f"{dollars(comparison.shared_micros_per_1000_requests)} for 1,000 requests"
    rows.append(("Price", per_request, f"{dollars(comparison.merged_micros_per_replica_hour)} a replica-hour", ""))
    print_table(["", "Shared", "Merged", "Change"], rows)
    if comparison.break_even_requests_per_hour:
        say(f"\nOne replica is cheaper above {comparison.break_even_requests_per_hour:,} such requests an hour.")
