"""Fetches what a job works on into the working folder."""

from pathlib import Path

from tunery.datasets.rows import Row, read_rows
from tunery.engine.attempt import Attempt
from tunery.graders.probes import choose_confinement
from tunery.graders.python import Grader
from tunery.schemas.attempts import JobSpec


def fetch_rows(attempt: Attempt, spec: JobSpec) -> dict[str, list[Row]]:
    """The checked rows of `training_file` and, if the job has one, `validation_file`."""
    names = ["training_file", "validation_file"] if spec.has_validation else ["training_file"]
    return {name: list(read_rows(attempt.download(name, Path(name)), name)) for name in names}


def fetch_folder(attempt: Attempt, folder: str, names: tuple[str, ...]) -> Path:
    for name in names:
        attempt.download(f"{folder}/{name}", Path(folder, name))
    return Path(folder)


def open_grader(spec: JobSpec) -> Grader:
    confined = choose_confinement(Path.cwd(), spec.allow_unconfined_graders)
    return Grader(spec.grader, spec.hyperparameters.grader_timeout_seconds, Path.cwd(), confined)
