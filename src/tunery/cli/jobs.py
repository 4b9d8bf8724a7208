"""`tunery jobs`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from tunery.cli.output import AsJson, Columns, Limit, local_time, print_json, say, show_list, show_one
from tunery.schemas.jobs import Checkpoint, Job
from tunery.sdk.client import Tunery
from tunery.sdk.errors import JobFailedError

app = typer.Typer(help="Train models and follow their jobs.", no_args_is_help=True)

_SUMMARY: Columns[Job] = {
    "Job": lambda job: job.id,
    "Status": lambda job: job.status,
    "Step": lambda job: f"{job.step}/{job.total_steps}" if job.total_steps else None,
    "Created": lambda job: local_time(job.created_at),
    "Model": lambda job: job.fine_tuned_model or job.model,
}
_DETAIL: Columns[Job] = {
    **_SUMMARY,
    "Waiting for": lambda job: job.waiting_for,
    "Error": lambda job: job.error.message if job.error else None,
}
_CHECKPOINT: Columns[Checkpoint] = {
    "Step": lambda checkpoint: checkpoint.step_number,
    "Training reward": lambda checkpoint: _metric(checkpoint, "train_mean_reward"),
    "Validation reward": lambda checkpoint: _metric(checkpoint, "full_valid_mean_reward"),
    "Model": lambda checkpoint: checkpoint.fine_tuned_model_checkpoint,
}
_JOB_OPTIONS = ("model", "data", "grader", "validation", "suffix", "seed", "metadata")


@app.command()
def create(
    model: Annotated[str, typer.Option(help="A base model, a fine-tuned model or a checkpoint.")],
    data: Annotated[str, typer.Option(help="A JSONL file, or an uploaded file's id.")],
    grader: Annotated[Path, typer.Option(help="A Python file that defines grade(sample, item).")],
    validation: Annotated[str | None, typer.Option(help="Held-out rows, given like --data.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="A hyperparameter. Repeat for more.")
    ] = None,
    suffix: Annotated[str | None, typer.Option(help="Goes into the model's name.")] = None,
    seed: int | None = None,
    wait: Annotated[bool, typer.Option(help="Follow the job to its end.")] = True,
    as_json: AsJson = False,
) -> None:
    """Start a job and follow it."""
    hyperparameters = dict(map(_hyperparameter, settings or []))
    job = Tunery().jobs.create(
        model=model, data=data, grader=grader, validation=validation, suffix=suffix, seed=seed, **hyperparameters
    )
    if wait:
        watch(job.id, as_json)
    else:
        show_one(job, _DETAIL, as_json)


@app.command()
def watch(job_id: str, as_json: AsJson = False) -> None:
    """Follow a job to its end. Interrupting this leaves the job running."""
    try:
        show_one(Tunery().jobs.wait(job_id, progress=True), _DETAIL, as_json)
    except JobFailedError as failure:
        if as_json:
            print_json(failure.job)
        raise
    except KeyboardInterrupt:
        say(f"The job goes on, and so does its billing. To stop it: tunery jobs cancel {job_id}", stderr=True)
        raise


@app.command("list")
def list_jobs(limit: Limit = 20, as_json: AsJson = False) -> None:
    """List jobs, newest first."""
    show_list(Tunery().jobs.list(limit), _SUMMARY, as_json, "No jobs yet. Start one with: tunery jobs create")


@app.command()
def get(job_id: str, as_json: AsJson = False) -> None:
    """Show a job."""
    show_one(Tunery().jobs.get(job_id), _DETAIL, as_json)


@app.command()
def cancel(job_id: str, as_json: AsJson = False) -> None:
    """Stop a job and its billing. Its checkpoints stay usable."""
    show_one(Tunery().jobs.cancel(job_id), _DETAIL, as_json)


@app.command()
def events(job_id: str, as_json: AsJson = False) -> None:
    """Print a job's events, oldest first, with what its grader printed."""
    found = Tunery().jobs.events(job_id)
    if as_json:
        print_json(found)
        return
    for event in found:
        say(f"{local_time(event.created_at)} {event.level:<5} {event.message}")


@app.command()
def checkpoints(job_id: str, as_json: AsJson = False) -> None:
    """List the checkpoints that a job keeps."""
    show_list(Tunery().jobs.checkpoints(job_id), _CHECKPOINT, as_json, "This job has no checkpoint.")


def _metric(checkpoint: Checkpoint, name: str) -> str | None:
    return f"{checkpoint.metrics[name]:.3f}" if name in checkpoint.metrics else None


def _hyperparameter(setting: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in setting.partition("="))
    if not equals or name in _JOB_OPTIONS:
        raise typer.BadParameter(f"{setting!r} is not a hyperparameter's NAME=VALUE", param_hint="--set")
    try:
        return name, json.loads(value, parse_constant=str)
    except ValueError:
        return name, value
