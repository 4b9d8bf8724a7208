"""`tunery demo`: trains, serves and bills a model on a throwaway server, using only the SDK as any user would."""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import track

from tunery.cli.output import print_table, say, show_usage
from tunery.demo import grader, parcels
from tunery.sdk.client import Tunery
from tunery.sdk.errors import TuneryError

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 20
MAX_TOKENS = 28
SAMPLES_SHOWN = 3


def run_demo(steps: int, held_out: int, seed: int) -> None:
    started = time.monotonic()
    # Exit by an exception on these signals, so that the server is stopped and its folder is removed.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    say("1. Starting a throwaway Tunery server", "bold")
    with _tenant_on_new_server() as client:
        say(f"\n2. Teaching {BASE_MODEL} to turn parcel bookings into JSON", "bold")
        say("The first run downloads the model, about 270 MB.")
        job = client.jobs.create(
            model=BASE_MODEL,
            data=parcels.rows("training", 200),
            validation=parcels.rows("validation", 16),
            grader=grader.__file__,
            evaluation_grader={"type": "json_match", "reference": "{{ item.booking }}"},
            suffix="parcels",
            seed=seed,
            max_steps=steps,
            batch_size=2,
            group_size=8,
            learning_rate=4e-4,
            max_completion_tokens=MAX_TOKENS,
            eval_interval=5,
        )
        job = client.jobs.wait(job, progress=True)

        say(f"\n3. Asking both models about {held_out} bookings that training never saw", "bold")
        rows = parcels.rows("held_out", held_out)
        models = {"Base model": BASE_MODEL, "Adapter": job.fine_tuned_model or ""}
        answers = {label: _ask(client, model, label, rows) for label, model in models.items()}
        _compare(rows, answers)

        say("\n4. The bill", "bold")
        show_usage(client.usage.get())
    say(f"\nDone in {time.monotonic() - started:.0f} seconds. The README shows how to train on a task of your own.")


@contextmanager
def _tenant_on_new_server() -> Iterator[Tunery]:
    """Start a server in a temporary folder, and yield a client for a new tenant on it."""
    admin_key = secrets.token_urlsafe()
    os.environ.pop("TUNERY_TENANT", None)  # Otherwise the clients would act for a tenant of another server.
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith("TUNERY_")},
        "TUNERY_ADMIN_KEY": admin_key,
        # This server runs only our own grader, and the demo must also work on macOS, which lacks the sandbox.
        "TUNERY_ALLOW_UNCONFINED_GRADERS": "true",
    }
    with tempfile.TemporaryDirectory(prefix="tunery-demo-") as folder:
        command = [sys.executable, "-P", "-m", "tunery", "serve", "--port", "0", "--data-dir", folder]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, process_group=0) as server:
            try:
                listening = server.stdout and server.stdout.readline().strip()
                if not listening:
                    raise TuneryError("The server did not start.")
                say(listening)
                url = listening.split()[-1]
                with Tunery(base_url=url, api_key=admin_key) as operator:
                    tenant = operator.tenants.create("demo")
                with Tunery(base_url=url, api_key=tenant.api_key) as client:
                    yield client
            finally:
                server.terminate()
                server.wait()


def _ask(client: Tunery, model: str, label: str, rows: list[dict[str, Any]]) -> list[str]:
    console = Console(stderr=True)
    tracked_rows = track(rows, label, console=console, transient=True, disable=not console.is_terminal)
    return [client.chat(model, row["messages"], max_tokens=MAX_TOKENS, temperature=0).text for row in tracked_rows]


def _compare(rows: list[dict[str, Any]], answers: dict[str, list[str]]) -> None:
    """Print a few answers from each model, and then a table of the models' scores."""
    for index, row in enumerate(rows[:SAMPLES_SHOWN]):
        say(row["messages"][0]["content"].splitlines()[0], "cyan")
        for label, texts in answers.items():
            say(f"  {label + ':':<12}{' '.join(texts[index].split())}")
    summary = []
    for label, texts in answers.items():
        scores = [_score(text, row) for text, row in zip(texts, rows, strict=True)]
        exact = scores.count(1.0)
        summary.append((label, f"{exact / len(rows):.0%} ({exact}/{len(rows)})", f"{sum(scores) / len(rows):.2f}"))
    print()
    print_table(["Model", "Exact match", "Mean reward"], summary)


def _score(answer: str, row: dict[str, Any]) -> float:
    try:
        parsed = json.loads(answer)
    except ValueError:
        parsed = None
    return grader.grade({"output_text": answer, "output_json": parsed}, row)
