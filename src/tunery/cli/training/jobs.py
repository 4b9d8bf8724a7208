"""`tunery jobs`: start, follow and manage fine-tuning jobs. The commands for their rollouts are in `rollouts.py`."""

from typing import Annotated, Any

import typer

from tunery.cli import money, options
from tunery.cli.output import DELETED, AsJson, Columns, Limit, local_time, print_json, say, show_list, show_one
from tunery.cli.training import rollouts
from tunery.schemas.estimates import Estimate
from tunery.schemas.job_options import Compute
from tunery.schemas.jobs import Checkpoint, GraderVersion, Job, MethodType
from tunery.schemas.usage import duration, in_dollars
from tunery.sdk.client import Tunery
from tunery.sdk.errors import JobFailedError
from tunery.sdk.helpers.progress import event_text

app = options.command_group("Train models and follow their jobs.")
app.command("rollouts")(rollouts.list_rollouts)
app.command()(rollouts.rescore)
app.command("marks")(rollouts.list_marks)
app.command()(rollouts.mark)
app.command()(rollouts.unmark)

StartingModel = Annotated[str, typer.Option(help="Start from this base model, fine-tuned model or checkpoint.")]
Method = Annotated[MethodType, typer.Option(help="A supervised job learns the answers in the rows, and has no grader.")]
Validation = Annotated[
    str | None, typer.Option(help="Validate on these held-out rows, given in the same way as --data.")
]
ValidationShare = Annotated[
    float | None, typer.Option(help="Hold out this share of the training rows, such as 0.1, and validate on them.")
]
EvaluationGrader = Annotated[
    str | None, typer.Option(help="Also score the validation rows with this grader, which is never trained on.")
]
ComputeOption = Annotated[
    Compute | None,
    typer.Option(
        help="Share the base model's training pool and pay for the job's share of it, or pay for a machine of its own."
    ),
]

_SUMMARY: Columns[Job] = {
    "Job": lambda job: job.id,
    "Status": lambda job: job.status,
    "Step": lambda job: f"{job.step}/{job.total_steps}" if job.total_steps else None,
    "Created": lambda job: local_time(job.created_at),
    "Started by": lambda job: job.created_by,
    "Model": lambda job: job.fine_tuned_model or job.model,
}
_DETAIL: Columns[Job] = {
    **_SUMMARY,
    "Best": lambda job: (
        job.best_model and job.best_model + " (no checkpoint beat the start)" * (job.beat_start is False)
    ),
    "Forked from": lambda job: job.forked_from,
    "Compute": lambda job: job.compute,
    "GPUs": lambda job: job.gpus if job.gpus and job.gpus > 1 else None,
    "Validation share": lambda job: job.validation_share or None,
    "Response format": lambda job: _response_format(job),
    "Cost": lambda job: in_dollars(job.spent_micros),
    "Estimate": lambda job: _summary(job.estimate) if job.estimate and not job.finished else None,
    "Budget": lambda job: money.format_limit(job.budget_micros),
    "Paused for": lambda job: job.paused_for,
    "Waiting for": lambda job: job.waiting_for,
    "Error": lambda job: job.error and job.error.message,
}
_ESTIMATE: Columns[Estimate] = {
    "Time": lambda estimate: f"about {duration(estimate.seconds)}, for {estimate.steps:,} step(s)",
    "Cost": lambda estimate: f"about {in_dollars(estimate.amount_micros, 2)}",
    "Billed for": lambda estimate: (
        f"about {duration(estimate.training_seconds or estimate.seconds)} "
        + ("of a shared pool's work" if estimate.compute == "shared" else "of dedicated compute")
        + (f", added up over {estimate.gpus} GPUs" if estimate.gpus > 1 else "")
    ),
    "High": lambda estimate: (
        f"about {in_dollars(estimate.high_micros, 2)}, if every answer runs to max_completion_tokens"
        if estimate.high_micros > 1.1 * estimate.amount_micros
        else None
    ),
    "Tokens": lambda estimate: (
        f"{estimate.prompt_tokens:,.0f} in a prompt, and {estimate.completion_tokens:,.0f} expected in an answer"
    ),
    "Note": lambda estimate: " ".join(estimate.notes) or None,
}
_CHECKPOINT: Columns[Checkpoint] = {
    "Step": lambda checkpoint: checkpoint.step_number,
    "Training reward": lambda checkpoint: _metric(checkpoint, "train_mean_reward"),
    "Validation reward": lambda checkpoint: _metric(checkpoint, "full_valid_mean_reward"),
    "Evaluation score": lambda checkpoint: _metric(checkpoint, "full_valid_evaluation_score"),
    "Model": lambda checkpoint: checkpoint.fine_tuned_model_checkpoint,
}
_SUPERVISED_CHECKPOINT: Columns[Checkpoint] = {
    "Step": _CHECKPOINT["Step"],
    "Training loss": lambda checkpoint: _metric(checkpoint, "train_loss"),
    "Validation loss": lambda checkpoint: _metric(checkpoint, "full_valid_loss"),
    "Token accuracy": lambda checkpoint: _metric(checkpoint, "full_valid_mean_token_accuracy"),
    "Model": _CHECKPOINT["Model"],
}
_GRADER: Columns[GraderVersion] = {
    "Version": lambda version: version.version,
    "Steps": lambda version: (
        f"{version.first_step} to {version.last_step}" if version.last_step else f"from {version.first_step}"
    ),
    "Type": lambda version: version.grader["type"],
    "Grader": lambda version: version.grader["name"],
}


@app.command()
def create(
    model: StartingModel,
    data: options.OptionalData = None,
    grader: options.OptionalGrader = None,
    validation: Validation = None,
    validation_share: ValidationShare = None,
    settings: options.Settings = None,
    suffix: Annotated[str | None, typer.Option(help="Put this text in the fine-tuned model's name.")] = None,
    seed: int | None = None,
    wait: options.Wait = True,
    as_json: AsJson = False,
    evaluation_grader: EvaluationGrader = None,
    user_column: options.UserColumn = None,
    system_column: options.SystemColumn = None,
    prompt_template: options.PromptTemplate = None,
    column_options: options.ColumnOptions = None,
    budget: options.Budget = None,
    method: Method = "reinforcement",
    assistant_column: options.AssistantColumn = None,
    tasks: options.Tasks = None,
    environment: options.EnvironmentOption = None,
    max_turns: options.MaxTurns = None,
    max_seconds: options.MaxSeconds = None,
    response_format: options.ResponseFormat = None,
    compute: ComputeOption = None,
) -> None:
    """Start a job and follow it."""
    job = Tunery().jobs.create(
        model=model,
        data=data,
        grader=grader,
        validation=validation,
        suffix=suffix,
        seed=seed,
        evaluation_grader=evaluation_grader,
        columns=options.columns(user_column, system_column, assistant_column, prompt_template, column_options),
        method=method,
        environment=options.environment(environment, max_turns, max_seconds),
        tasks=list(map(options.task, tasks or [])),
        budget_micros=money.limit(budget),
        **_job_settings(settings, response_format, validation_share=validation_share, compute=compute),
    )
    _follow(job, wait, as_json)


@app.command()
def estimate(
    model: StartingModel,
    data: options.OptionalData = None,
    grader: options.OptionalGrader = None,
    validation: Validation = None,
    validation_share: ValidationShare = None,
    settings: options.Settings = None,
    evaluation_grader: EvaluationGrader = None,
    user_column: options.UserColumn = None,
    system_column: options.SystemColumn = None,
    prompt_template: options.PromptTemplate = None,
    column_options: options.ColumnOptions = None,
    as_json: AsJson = False,
    method: Method = "reinforcement",
    assistant_column: options.AssistantColumn = None,
    tasks: options.Tasks = None,
    environment: options.EnvironmentOption = None,
    max_turns: options.MaxTurns = None,
    max_seconds: options.MaxSeconds = None,
    response_format: options.ResponseFormat = None,
    check: Annotated[bool, typer.Option("--check", help="Also try the graders and the environment.")] = False,
    compute: ComputeOption = None,
) -> None:
    """Estimate a job's time and cost, without starting it."""
    job_estimate = Tunery().jobs.estimate(
        model=model,
        data=data,
        grader=grader,
        validation=validation,
        evaluation_grader=evaluation_grader,
        columns=options.columns(user_column, system_column, assistant_column, prompt_template, column_options),
        method=method,
        environment=options.environment(environment, max_turns, max_seconds),
        tasks=list(map(options.task, tasks or [])),
        check=check,
        **_job_settings(settings, response_format, validation_share=validation_share, compute=compute),
    )
    show_one(job_estimate, _ESTIMATE, as_json)


@app.command("budget")
def set_budget(job_id: str, amount: money.LimitArgument, as_json: AsJson = False) -> None:
    """Set the cost at which a job pauses."""
    show_one(Tunery().jobs.set_budget(job_id, money.limit(amount)), _DETAIL, as_json)


@app.command()
def pause(job_id: str, as_json: AsJson = False) -> None:
    """Pause a job. It finishes its current step, saves a checkpoint and frees its compute."""
    show_one(Tunery().jobs.pause(job_id), _DETAIL, as_json)


@app.command()
def resume(
    job_id: str,
    grader: options.RevisedGrader = None,
    wait: options.Wait = True,
    as_json: AsJson = False,
    budget: options.Budget = None,
    task: options.WhichTask = None,
    task_graders: options.TaskGraders = None,
    expected_grader_version: Annotated[
        int | None, typer.Option(help="Refuse to resume if the job's grader is no longer this version.")
    ] = None,
    expected_step: Annotated[int | None, typer.Option(help="Refuse to resume a pause at another step.")] = None,
) -> None:
    """Resume a paused job and follow it."""
    by_task = options.pairs(task_graders, "--task-grader")
    if budget is not None:
        Tunery().jobs.set_budget(job_id, money.limit(budget))
    job = Tunery().jobs.resume(
        job_id,
        grader=grader,
        task=task,
        graders=by_task,
        expected_grader_version=expected_grader_version,
        expected_step=expected_step,
    )
    _follow(job, wait, as_json)


@app.command()
def fork(
    job_id: str,
    step: Annotated[
        int | None,
        typer.Option(
            help="Start from this step's checkpoint. Step 0 is the job's starting model.", show_default="the last"
        ),
    ] = None,
    grader: options.RevisedGrader = None,
    settings: options.Settings = None,
    suffix: str | None = None,
    wait: options.Wait = True,
    as_json: AsJson = False,
    budget: options.Budget = None,
    task: options.WhichTask = None,
    task_graders: options.TaskGraders = None,
    compute: ComputeOption = None,
) -> None:
    """Start a new job from one of a job's checkpoints."""
    changes = _job_settings(settings, compute=compute)
    job = Tunery().jobs.fork(
        job_id,
        step=step,
        grader=grader,
        task=task,
        graders=options.pairs(task_graders, "--task-grader"),
        suffix=suffix,
        budget_micros=money.limit(budget),
        **changes,
    )
    _follow(job, wait, as_json)


@app.command()
def graders(job_id: str, as_json: AsJson = False) -> None:
    """List the graders that a job has trained with."""
    show_list(Tunery().jobs.graders(job_id), _GRADER, as_json, "This job has no grader.")


@app.command()
def watch(job_id: str, as_json: AsJson = False) -> None:
    """Follow a job until it ends or pauses. Interrupting this leaves the job running."""
    try:
        job = Tunery().jobs.wait(job_id, progress=True)
        show_one(job, _DETAIL, as_json)
        if job.status == "paused" and job.paused_for not in ("budget", "monthly_cap", "payment", "storage"):
            if job.method["type"] == "reinforcement":
                say(f"Read its answers with: tunery jobs rollouts {job_id} --sort highest", stderr=True)
            say(f"Go on with: tunery jobs resume {job_id}", stderr=True)
    except JobFailedError as failure:
        if as_json:
            print_json(failure.job)
        raise
    except KeyboardInterrupt:
        say(f"The job is still running, and is still billed. To stop it: tunery jobs cancel {job_id}", stderr=True)
        raise


@app.command("list")
def list_jobs(limit: Limit = 20, as_json: AsJson = False) -> None:
    """List jobs, newest first."""
    show_list(Tunery().jobs.list(limit), _SUMMARY, as_json, "No jobs yet. Start one with: tunery jobs create")


@app.command()
def get(job_id: str, as_json: AsJson = False) -> None:
    """Show a job."""
    show_one(Tunery().jobs.get(job_id), _DETAIL, as_json)


@app.command("request")
def get_request(job_id: str) -> None:
    """Print, as JSON, the body of the API request that would start a job again."""
    print_json(Tunery().jobs.request(job_id))


@app.command()
def cancel(job_id: str, as_json: AsJson = False) -> None:
    """Stop a job and its billing. Its checkpoints stay usable."""
    show_one(Tunery().jobs.cancel(job_id), _DETAIL, as_json)


@app.command()
def delete(
    job_id: str,
    models: Annotated[bool, typer.Option("--models", help="Also delete its model and its checkpoints.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete a job that has ended, with its events, rollouts and marks."""
    show_one(Tunery().jobs.delete(job_id, models=models), DELETED, as_json)


@app.command()
def events(job_id: str, as_json: AsJson = False) -> None:
    """Print a job's events, oldest first, with what its grader printed."""
    job_events = Tunery().jobs.events(job_id)
    if as_json:
        print_json(job_events)
        return
    for event in job_events:
        say(f"{local_time(event.created_at)} {event.level:<5} {event_text(event)}")


@app.command()
def checkpoints(job_id: str, as_json: AsJson = False) -> None:
    """List the checkpoints that a job keeps."""
    job_checkpoints = Tunery().jobs.checkpoints(job_id)
    is_supervised = job_checkpoints and "train_loss" in job_checkpoints[0].metrics
    columns = _SUPERVISED_CHECKPOINT if is_supervised else _CHECKPOINT
    show_list(job_checkpoints, columns, as_json, "This job has no checkpoint.")


def _summary(estimate: Estimate) -> str:
    return f"{in_dollars(estimate.amount_micros, 2)} in all, with {duration(estimate.remaining_seconds)} left"


def _metric(checkpoint: Checkpoint, name: str) -> str | None:
    return f"{checkpoint.metrics[name]:.3f}" if name in checkpoint.metrics else None


def _follow(job: Job, wait: bool, as_json: bool) -> None:
    if wait:
        watch(job.id, as_json)
    else:
        show_one(job, _DETAIL, as_json)


def _job_settings(settings: list[str] | None, response_format: str | None = None, **flags: object) -> dict[str, Any]:
    """Return the --set options, and the flags that were given, as keyword arguments for the SDK."""
    flags["response_format"] = options.response_format(response_format)
    return options.hyperparameters(settings) | {name: value for name, value in flags.items() if value is not None}


def _response_format(job: Job) -> str | None:
    """Say what the job's answers are held to, if anything."""
    method = job.method.get("reinforcement") or {}
    types = {task["response_format"]["type"] for task in method.get("tasks") or [method] if "response_format" in task}
    return f"{' and '.join(sorted(types))}. Send the same response_format when you call the model" if types else None
