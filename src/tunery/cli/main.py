"""The `tunery` command, and its exit codes."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from tunery.cli import server
from tunery.cli.accounts import access, billing, prices, webhooks
from tunery.cli.demo import STEPS, run_demo
from tunery.cli.output import AsJson, print_json, say
from tunery.cli.serving import adapters, aliases, deployments, models, pools, traffic
from tunery.cli.training import environments, evaluations, files, graders, jobs, schedules, trainers
from tunery.sdk.chat import ChatOptions
from tunery.sdk.client import Tunery
from tunery.sdk.errors import (
    APIError,
    DeploymentFailedError,
    EvaluationFailedError,
    JobFailedError,
    TuneryError,
    UnreachableError,
)
from tunery.sdk.helpers.progress import plain

app = typer.Typer(
    help="Reinforcement fine-tuning: prompts and a grader in, a served and metered adapter out.",
    epilog="Clients read TUNERY_BASE_URL and TUNERY_API_KEY. Exit codes: 1 refused or failed, 2 wrong usage, "
    "3 key not accepted, 4 server unreachable, 5 job, deployment or evaluation failed, "
    "6 audit, promotion or reconciliation not passed.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.add_typer(jobs.app, name="jobs")
app.add_typer(trainers.app, name="trainers")
app.add_typer(aliases.app, name="aliases")
app.add_typer(traffic.app, name="traffic")
app.add_typer(schedules.app, name="schedules")
app.add_typer(deployments.app, name="deployments")
app.add_typer(models.app, name="models")
app.add_typer(graders.app, name="graders")
app.add_typer(environments.app, name="environments")
app.add_typer(graders.endpoints, name="endpoints")
app.add_typer(evaluations.app, name="evaluations")
app.add_typer(evaluations.promotions, name="promotions")
app.add_typer(files.app, name="files")
app.add_typer(adapters.app, name="adapters")
app.add_typer(access.keys, name="keys")
app.add_typer(access.tenants, name="tenants")
app.add_typer(pools.app, name="pools")
app.add_typer(billing.app, name="billing")
app.add_typer(prices.app, name="prices")
app.add_typer(webhooks.app, name="webhooks")


def _print_version(asked: bool) -> None:
    if asked:
        say(version("tunery"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    tenant: Annotated[
        str | None, typer.Option(help="For operators: act for this tenant, with TUNERY_ADMIN_KEY. It is recorded.")
    ] = None,
) -> None:
    if tenant is not None:  # every command makes its client from the environment
        if not (tenant and os.environ.get("TUNERY_ADMIN_KEY")):
            raise TuneryError("--tenant needs a tenant's id or name, and TUNERY_ADMIN_KEY.")
        os.environ.update(TUNERY_TENANT=tenant, TUNERY_API_KEY=os.environ["TUNERY_ADMIN_KEY"])


for command in (
    server.serve,
    server.migrate,
    server.doctor,
    server.install_vllm,
    server.backup,
    server.restore,
    access.audit_log,
):
    app.command()(command)


@app.command()
def demo(
    steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = STEPS,
    held_out: Annotated[int, typer.Option(min=1, max=600, help="Prompts to score both models on.")] = 40,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Train, serve and bill a small model on a throwaway server."""
    server.require_extras("sqlmodel", "trl")
    run_demo(steps, held_out, seed)


@app.command()
def chat(
    model: str,
    message: str,
    system: Annotated[str | None, typer.Option(help="A system message to go first.")] = None,
    max_tokens: int = 256,
    temperature: float = 0.0,
    as_json: AsJson = False,
) -> None:
    """Ask a model one question."""
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": message})
    options = ChatOptions(max_tokens=max_tokens, temperature=temperature)
    if as_json:
        print_json(Tunery().chat(model, messages, **options))
        return
    for text in Tunery().stream_chat(model, messages, **options):
        print(plain(text).plain, end="", flush=True)
    print()


app.command()(billing.usage)


def exit_code(error: Exception) -> int:
    if isinstance(error, APIError) and error.status in (401, 403):
        return 3
    if isinstance(error, JobFailedError | DeploymentFailedError | EvaluationFailedError):
        return 5
    return 4 if isinstance(error, UnreachableError) else 1


def main() -> None:
    try:
        app()
    except (TuneryError, OSError) as error:
        say(f"Error: {error}", "red", stderr=True)
        sys.exit(exit_code(error))
