"""The commands that run or maintain an installation. They read the server's own settings, and do not use the API."""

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

DataDir = Annotated[
    Path | None, typer.Option(help="Keep the server's state in this folder.", show_default="tunery-data")
]


def serve(
    host: Annotated[str, typer.Option(help="Listen on this address.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="Listen on this port. 0 takes any free port.")] = 8000,
    data_dir: DataDir = None,
) -> None:
    """Run the server. Its other settings are TUNERY_* environment variables."""
    # Garbage collection frees nothing while libraries load, yet takes a fifth of the start-up time.
    # `server.serve` turns it back on.
    gc.disable()
    with _settings(data_dir) as settings:
        if settings.compute == "local":  # Workloads will run in this Python environment.
            require_extras("trl")
        from tunery.api import server

        server.serve(settings, host, port)


def migrate(data_dir: DataDir = None) -> None:
    """Upgrade the database to this version of Tunery. The server also does this when it starts."""
    with _settings(data_dir) as settings:
        from tunery.operations.startup import locked, open_database

        with locked(settings), closing(open_database(settings)) as db:
            db.migrate()
    say("The database is up to date.")


def doctor(
    data_dir: DataDir = None,
    quick: Annotated[bool, typer.Option("--quick", help="Skip the trial workloads.")] = False,
    wait: Annotated[
        float, typer.Option(min=0, help="Let each trial workload wait this many seconds for a machine.")
    ] = 600,
) -> None:
    """Check what the server depends on, with a trial workload on each kind of machine. Exits with 1 on a failure."""
    with _settings(data_dir) as settings:
        from tunery.operations.doctor import run_quick_checks
        from tunery.operations.doctor_workloads import run_workload_checks

        checks = list(run_quick_checks(settings))
        if not quick and next(check.passed for check in checks if check.name == "Compute"):
            checks += run_workload_checks(settings, wait, lambda name: say(f"{name}: running a workload", stderr=True))
    print_table(
        ["Check", "Result", "Detail"],
        [(check.name, "ok" if check.passed else "FAILED", check.detail) for check in checks],
    )
    if not all(check.passed for check in checks):
        raise typer.Exit(1)


def install_vllm(
    folder: Annotated[
        Path | None, typer.Option(help="Install into this folder. The default is inside Tunery's environment.")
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
    more_settings = f" TUNERY_CPU_ENGINE=embedded TUNERY_VLLM_COMMAND={shlex.quote(str(command))}" if folder else ""
    say(f"vLLM is installed. Set TUNERY_ENGINE=vllm{more_settings}, and check it with `tunery doctor`.")


def backup(folder: Path, data_dir: DataDir = None) -> None:
    """Copy the database, the stored files and copied base models into a new folder. The server can go on running."""
    with _settings(data_dir) as settings:
        from tunery.operations.backup import back_up

        manifest = back_up(settings, folder)
    files = len(manifest.hashes) - len(manifest.rows)
    say(f"Saved {sum(manifest.rows.values()):,} rows and {files:,} files to {folder}")
    if manifest.faults:
        raise TuneryError(
            f"{manifest.describe_faults()}\nAll else was saved, and this backup can be restored. To mend one of these, "
            "copy it from the blobs folder of an earlier backup into the blob store, or have its tenant delete it."
        )


def restore(folder: Path, data_dir: DataDir = None) -> None:
    """Restore a backup into an empty installation. The server must not be running."""
    with _settings(data_dir) as settings:
        from tunery.operations import backup

        manifest = backup.restore(settings, folder)
    rows = manifest.rows
    say(f"Restored {rows['tenants']:,} tenant(s), {rows['jobs']:,} job(s) and {rows['ledger']:,} charge(s).")
    if manifest.faults:
        say(manifest.describe_faults())


def accept_blob(key: str, data_dir: DataDir = None) -> None:
    """Record a blob's present content as correct, after you have put a good copy back. The server can go on running."""
    with _settings(data_dir) as settings:
        from tunery.operations.accepted_blobs import accept
        from tunery.operations.startup import open_blobs, open_database

        with closing(open_database(settings)) as db:
            accept(open_blobs(settings), db, key)
    say(f"Recorded the hash of {key} as it now is.")


def bill_log(log: Annotated[Path, typer.Argument(exists=True, dir_okay=False)], data_dir: DataDir = None) -> None:
    """Bill the charges that a server's log names as unwritten. None is billed twice. The server can go on running."""
    with _settings(data_dir) as settings:
        from tunery.billing import unwritten
        from tunery.core.checked_blobs import CheckedBlobStore, DamagedBlobError
        from tunery.core.errors import OutageError, StartupError
        from tunery.operations.startup import open_blobs, open_database

        with closing(open_database(settings)) as db, log.open(errors="replace") as lines:
            blobs = CheckedBlobStore(open_blobs(settings), db, seems_whole=lambda key: False)
            try:
                named, added = unwritten.bill_log(db, blobs, lines)
            except (DamagedBlobError, OutageError) as error:
                raise StartupError(f"Nothing was billed, since the ledger's archive cannot be read. {error}") from None
    say(f"The log names {named:,} charge(s). {added:,} were billed, and the ledger already had the rest.")


def require_extras(*modules: str) -> None:
    """Raise an error that says what to install, unless all these modules can be imported."""
    if not all(map(find_spec, modules)):
        raise TuneryError(
            'This command needs packages that are not installed. In a clone of Tunery, run: pip install ".[all]"'
        )


@contextmanager
def _settings(data_dir: Path | None) -> Iterator["Settings"]:
    """Yield the server's settings. Bad settings, and failures to start or to reach a service, become TuneryError."""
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
        lines = []
        for problem in error.errors():
            setting, *fields = map(str, problem["loc"])
            lines.append(f"TUNERY_{'.'.join([setting.upper(), *fields])}: {problem['msg']}")
        raise TuneryError("\n".join(lines)) from None
    try:
        yield settings
    except (StartupError, OutageError, OperationalError) as error:
        raise TuneryError(str(getattr(error, "orig", error))) from None
