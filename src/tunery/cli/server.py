"""The commands that work on an installation itself, with the server's own settings."""

import gc
import shlex
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import ValidationError

from tunery.cli.output import print_table, say
from tunery.sdk.errors import TuneryError

if TYPE_CHECKING:
    from tunery.core.settings import Settings

DataDir = Annotated[Path | None, typer.Option(help="Where state is kept.", show_default="tunery-data")]


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    data_dir: DataDir = None,
) -> None:
    """Run the platform. Other settings are TUNERY_* variables."""
    gc.disable()  # collections find nothing while libraries load, and take a fifth of the start. `serve` turns them on
    with _settings(data_dir) as settings:
        if settings.compute == "local":  # workloads are children of this interpreter
            require_extras("trl")
        from tunery.api import server

        server.serve(settings, host, port)


def migrate(data_dir: DataDir = None) -> None:
    """Bring the database up to this version. The server also does so when it starts."""
    with _settings(data_dir) as settings:
        from tunery.operations.startup import locked, open_database

        with locked(settings), closing(open_database(settings)) as db:
            db.migrate()
    say("The database is up to date.")


def doctor(
    data_dir: DataDir = None,
    quick: Annotated[bool, typer.Option("--quick", help="Run no workloads.")] = False,
    wait: Annotated[float, typer.Option(min=0, help="Seconds that each workload may wait for a machine.")] = 600,
) -> None:
    """Try all that the server depends on, and run a workload on each placement. Exits with 1 if something fails."""
    with _settings(data_dir) as settings:
        from tunery.operations.doctor import examine
        from tunery.operations.doctor_placements import examine_placements

        checks = list(examine(settings))
        if not quick and next(check.passed for check in checks if check.name == "Compute"):
            checks += examine_placements(settings, wait, lambda name: say(f"{name}: running a workload", stderr=True))
    print_table(["Check", "Result", "Detail"], [(it.name, "ok" if it.passed else "FAILED", it.detail) for it in checks])
    if not all(check.passed for check in checks):
        raise typer.Exit(1)


def install_vllm(
    folder: Annotated[
        Path | None, typer.Option(help="Where to put it. The default is inside Tunery's environment.")
    ] = None,
) -> None:
    """Install vLLM for CUDA into an environment of its own, since it needs older libraries than Tunery."""
    require_extras("sqlmodel")
    from tunery.core.compute import local_tools
    from tunery.core.errors import StartupError

    try:
        command = local_tools.install_vllm(folder.absolute() if folder else local_tools.VLLM_FOLDER)
    except StartupError as error:
        raise TuneryError(str(error)) from None
    elsewhere = f" TUNERY_CPU_ENGINE=embedded TUNERY_VLLM_COMMAND={shlex.quote(str(command))}" if folder else ""
    say(f"vLLM is installed. Set TUNERY_ENGINE=vllm{elsewhere}, and check it with `tunery doctor`.")


def backup(folder: Path, data_dir: DataDir = None) -> None:
    """Copy the database, the blobs and copied base models into a new folder. The server can go on running."""
    with _settings(data_dir) as settings:
        from tunery.operations.backup import back_up

        made = back_up(settings, folder)
    say(f"Saved {sum(made.rows.values()):,} rows and {len(made.hashes) - len(made.rows):,} files to {folder}")


def restore(folder: Path, data_dir: DataDir = None) -> None:
    """Fill an empty installation from a backup, with no server running."""
    with _settings(data_dir) as settings:
        from tunery.operations import backup

        made = backup.restore(settings, folder)
    say(
        f"Restored {made.rows['tenants']:,} tenant(s), "
        f"{made.rows['jobs']:,} job(s) and {made.rows['ledger']:,} charge(s)."
    )


def require_extras(*modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise TuneryError('This command needs more than the SDK. In a clone of Tunery, run: pip install ".[all]"')


@contextmanager
def _settings(data_dir: Path | None) -> Iterator["Settings"]:
    require_extras("sqlmodel")
    from pydantic_settings import SettingsError
    from sqlalchemy.exc import OperationalError

    from tunery.core.errors import OutageError, StartupError
    from tunery.core.settings import Settings

    try:
        settings = Settings(data_dir=data_dir) if data_dir else Settings()
    except SettingsError:
        raise TuneryError("TUNERY_KUBERNETES: not valid JSON") from None
    except ValidationError as error:
        places = [".".join(map(str, [str(each["loc"][0]).upper(), *each["loc"][1:]])) for each in error.errors()]
        raise TuneryError(
            "\n".join(f"TUNERY_{at}: {each['msg']}" for at, each in zip(places, error.errors(), strict=True))
        ) from None
    try:
        yield settings
    except (StartupError, OutageError, OperationalError) as error:
        raise TuneryError(str(getattr(error, "orig", error))) from None
